"""The answer doesn't depend on the cluster."""

import itertools
import random
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from tests.support.hub import REPO, Hub
from tests.support.models import SMOL, greedy, reference, text_of, tiny_llama

QUESTIONS = ["What is the capital of France?", "Write a short poem about rivers. 🦙", "Count from 1 to 30."]


def test_a_real_model_on_one_two_and_three_nodes_gives_transformers_tokens(cluster, smol):
    model, tokenizer = reference(smol), AutoTokenizer.from_pretrained(smol)
    chats, expected = [[{"role": "user", "content": question}] for question in QUESTIONS], []
    for messages in chats:
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        count = inputs["input_ids"].shape[1]
        new = model.generate(**inputs, do_sample=False, max_new_tokens=32)[0, count:]
        expected.append((tokenizer.decode(new, skip_special_tokens=True), count, len(new)))

    for names in ("a", "ab", "abc"):
        cluster.start(
            names[-1], *(["--model", f"{SMOL}:f32"] if names == "a" else []), join=names[1:] and "a"
        )
        entries = itertools.cycle(cluster.ready(len(names), *names))
        for node, messages, answer in zip(entries, chats, expected, strict=False):
            reply = node.openai.chat.completions.create(
                model=SMOL, messages=messages, temperature=0, max_tokens=32
            )
            usage = reply.usage
            assert (reply.choices[0].message.content, usage.prompt_tokens, usage.completion_tokens) == answer


def test_five_nodes_and_then_more_nodes_than_layers(cluster, tmp_path):
    folder = tiny_llama(tmp_path / "five", num_hidden_layers=5)
    expected = text_of(greedy(reference(folder), list(b"Once"), 40))
    for node in cluster.ring(f"{folder}:f32", 5, "--memory", "1G"):
        assert node.complete("Once", 40).choices[0].text == expected
    extra = cluster.start("f", "--memory", "500M", join="e")
    assert [stage["node"] for stage in extra.wait_ready(5)["stages"]].count("f") == 0
    assert extra.complete("Once", 40).choices[0].text == expected
    extra.wait(lambda: extra.alive() == list("abcdef"), "peers to introduce each other")


def test_requests_at_once_through_every_node_equal_their_solo_runs_though_pages_run_out(cluster, tiny):
    nodes = cluster.ring(f"{tiny}:q4", 3, "--context", 256, "--memory", "1200K")
    assert nodes[0].deployment()["pages"]["total"] < 100
    rng = random.Random(0)
    prompts = [rng.choices(range(256), k=rng.randint(1, 150)) for _ in range(12)]

    def ask(index):
        return nodes[index % 3].complete(prompts[index], 100, index % 2, seed=index).choices[0].text

    with ThreadPoolExecutor(12) as pool:
        together = list(pool.map(ask, range(12)))
    assert together == list(map(ask, range(12)))
    nodes[0].wait(lambda: nodes[0].deployment()["pages"]["used"] == 0, "every page to be free")


def test_a_ring_that_mixes_the_core_with_bf16_torch_kernels(cluster, smol):
    cluster.start("a", "--model", f"{smol}:q8")
    node = cluster.start("b", "--kernels", "torch", join="a")
    node.wait_ready(2)
    assert node.complete("1, 2, 3, 4, 5, 6,", 6).choices[0].text == " 7, 8,"
    assert "cpu (torch" in node.log and "warning" not in node.log


def test_a_prompt_whose_hidden_states_exceed_64_mib(cluster, tmp_path):
    sizes = {"hidden_size": 4096, "head_dim": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    folder = tiny_llama(tmp_path / "wide", max_position_embeddings=8192, **sizes)
    prompt = random.Random(0).choices(range(256), k=4200)
    reply = cluster.ring(f"{folder}:f32", 2)[0].complete(prompt, 3)
    assert reply.choices[0].text == text_of(greedy(reference(folder), prompt, 3))


def test_with_budgets_of_3_to_1_each_node_fetches_and_holds_its_share(cluster, tmp_path):
    folder = tiny_llama(tmp_path / "deep", num_hidden_layers=64, hidden_size=128, intermediate_size=512)
    with Hub(folder) as hub:
        cluster.start("a", "--memory", "1G", environment=hub.environment(tmp_path / "hub-a", "a"))
        flags = ("--memory", "3G", "--model", f"{REPO}:f32")
        node = cluster.start("b", *flags, join="a", environment=hub.environment(tmp_path / "hub-b", "b"))
        large, small = node.wait_ready(2)["stages"]
        assert (large["node"], small["node"]) == ("b", "a") and 2.6 < large["memory"] / small["memory"] < 3.4
        assert 2.6 < hub.weight_bytes("b") / hub.weight_bytes("a") < 3.4
        assert hub.weight_bytes() < 1.01 * (folder / "model.safetensors").stat().st_size


def test_scoring_4000_tokens_never_holds_their_whole_matrix_of_logits(cluster, tmp_path):
    def peak(node):
        return 1024 * int(
            re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{node.process.pid}/status").read_text())[1]
        )

    folder = tiny_llama(
        tmp_path / "wordy", vocab_size=100_000, num_hidden_layers=2, max_position_embeddings=4096
    )
    prompt = random.Random(0).choices(range(256), k=4000)
    nodes = cluster.ring(f"{folder}:f32", 2)
    before = list(map(peak, nodes))
    scores = nodes[1].complete(prompt, 0, echo=True, logprobs=1).choices[0].logprobs.token_logprobs
    assert all(peak(node) - old < 4000 * 100_000 * 4 / 10 for node, old in zip(nodes, before, strict=True))
    expected = reference(folder)(torch.tensor([prompt]), logits_to_keep=101).logits[0, :-1].log_softmax(1)
    assert len(scores) == 4000 and scores[-100:] == pytest.approx(
        expected[range(100), prompt[-100:]], abs=1e-3
    )
