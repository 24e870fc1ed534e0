"""Two nodes, three experts and the real sentence model, which the cluster adds by itself."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model

from benchmarks.routing_prompts import EXAMPLES, PROMPTS
from tests.support.cluster import Cluster
from tests.support.models import reference
from tests.support.sentences import MINILM, minilm_folder, reference_vectors


@pytest.fixture(scope="module")
def nodes(tmp_path_factory, tiny):
    folder, experts = tmp_path_factory.mktemp("routing"), {}
    for seed, (name, examples) in enumerate(EXAMPLES.items()):
        torch.manual_seed(seed)
        config = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        get_peft_model(reference(tiny), config).save_pretrained(folder / name)
        experts[name] = {"adapter": name, "examples": examples}
    experts["code"] |= {"patterns": ["^def "], "sampling": {"max_tokens": 3}}
    (folder / "experts.json").write_text(json.dumps(experts))
    minilm_folder()
    offline = {"environment": {"HF_HUB_OFFLINE": "1"}}
    with Cluster(folder) as cluster:
        flags = "--model", tiny, "--experts", folder / "experts.json", "--alias", "helper=code"
        cluster.start("a", *flags, **offline)
        cluster.start("b", join="a", **offline)
        for node in cluster.nodes.values():  # with no request to prompt it
            node.wait(lambda node=node: "Routing among" in node.log, "the examples' vectors")
        yield list(cluster.nodes.values())


def complete(node, prompt, **fields):
    status, reply = node.call(
        "/v1/completions", {"prompt": prompt, "temperature": 0, "ignore_eos": True, **fields}
    )
    assert status == 200, reply
    return reply


def test_nine_in_ten_model_labelled_prompts_reach_their_expert(nodes):
    cases = [(text, label) for label, texts in PROMPTS.items() for text in texts]
    assert len(cases) == 60 and not {text for text, _ in cases} & {e for es in EXAMPLES.values() for e in es}
    replies = [complete(nodes[i % 2], text, max_tokens=1) for i, (text, _) in enumerate(cases)]
    wrong = [case for case, reply in zip(cases, replies, strict=True) if reply["expert"] != [[case[1], 1]]]
    assert len(wrong) <= 6, wrong
    assert all(0 < reply["routing_duration"] <= reply["duration"] for reply in replies)


def test_a_routed_answer_is_its_experts_own(nodes):
    a, b = nodes
    routed = complete(b, "def soup(onions):")
    assert (routed["model"], routed["expert"], routed["usage"]["completion_tokens"]) == (
        "tiny",
        [["code", 1]],
        3,
    )
    assert routed["choices"] == complete(a, "def soup(onions):", model="helper")["choices"]
    assert routed["choices"] != complete(a, "def soup(onions):", experts=[], max_tokens=3)["choices"]
    assert complete(b, "def soup(onions):", max_tokens=5)["usage"]["completion_tokens"] == 5


def test_every_node_makes_the_same_mix(nodes):
    first, second = (
        complete(node, "Scale this cake recipe by three halves", top_experts=2) for node in nodes
    )
    assert [name for name, _ in first["expert"]] == ["cooking", "math"]
    assert sum(weight for _, weight in first["expert"]) == 1
    assert (first["expert"], first["choices"]) == (second["expert"], second["choices"])


def test_an_adapters_name_stands_for_its_bases_tokenizer(nodes):
    chat = {"messages": [{"role": "user", "content": "hello"}]}
    counts = [
        nodes[1].call("/v1/messages/count_tokens", chat | {"model": name}) for name in ("tiny", "helper")
    ]
    assert counts[0] == counts[1] and counts[0][0] == 200


def test_more_inputs_than_the_head_queues_get_sentence_transformers_vectors(nodes):
    texts = [*PROMPTS["math"], "word " * 254]  # the last fills the context
    expected = reference_vectors(minilm_folder(), texts)
    for node, inputs in zip(nodes, (texts, texts[:20] * 17), strict=True):
        reply = node.openai.embeddings.create(model=MINILM, input=inputs)
        vectors = torch.tensor([item.embedding for item in reply.data])
        assert (vectors * expected[[texts.index(text) for text in inputs]]).sum(dim=1).min() > 0.998
