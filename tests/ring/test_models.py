"""Real daemons, with each kind of model and each source of weights."""

import json
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from engines.formats.checkpoint import Safetensors
from tests.support.cluster import Cluster, patched, ringlet
from tests.support.families import family_model
from tests.support.ggufs import open_gguf, reference_of, write_gguf
from tests.support.hub import REPO, Hub
from tests.support.models import greedy, hub_folder, reference, text_of, tiny_llama
from tests.support.shards import Folder

PROMPT = "The three largest cities in France are"


def load(node, name, *flags):
    result = ringlet("load", name, *flags, "--url", node.url)
    assert result.returncode == 0, result.stderr
    return result.stdout


def states(node):
    return {deployment["model"]: deployment["state"] for deployment in node.status()["deployments"]}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("pair")) as cluster:
        yield cluster.start("a"), cluster.start("b", join="a")
        shutil.rmtree(cluster.folder / "a/cache"), shutil.rmtree(cluster.folder / "b/cache")


@pytest.mark.parametrize(
    ("name", "engine", "stages"),
    [
        ("openai-community/gpt2", "transformers", 2),
        ("google/flan-t5-small", "transformers", 1),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "native", 2),
    ],
)
def test_a_real_model_gives_transformers_greedy_text(pair, name, engine, stages):
    folder, whole_prompt = hub_folder(name), stages == 1
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = (AutoModelForSeq2SeqLM if whole_prompt else AutoModelForCausalLM).from_pretrained(
        folder, dtype=torch.float32
    )
    inputs = tokenizer(PROMPT, return_tensors="pt")
    output = model.generate(**inputs, do_sample=False, max_new_tokens=20)[0]
    expected = tokenizer.decode(output, skip_special_tokens=True).removeprefix("" if whole_prompt else PROMPT)
    del model

    pair[0].wait(lambda: pair[0].alive() == ["a", "b"], "both nodes")
    load(pair[0], f"{name}:f32", "--context", 512)
    for node in pair:
        deployment = node.wait_ready(stages)
        assert deployment["engine"] == engine and ("encoder" in deployment["reason"]) == whole_prompt
        reply = node.openai.completions.create(model=name, prompt=PROMPT, temperature=0, max_tokens=20)
        assert reply.choices[0].text == expected
    assert ringlet("rm", name, "--url", pair[1].url).returncode == 0
    pair[0].wait(lambda: not states(pair[0]), "the removal")


def test_a_gguf_and_longrope_on_two_nodes(pair, tiny, tmp_path):
    (tmp_path / "gguf").mkdir()
    path = write_gguf(tiny, tmp_path / "gguf/tiny-f32.gguf")
    assert "tiny-f32:gguf is ready: split by memory" in load(pair[0], path)
    expected = text_of(greedy(reference_of(open_gguf(path)), list(b"Once"), 10))
    assert pair[1].complete("Once", 10, model="tiny-f32").choices[0].text == expected

    load(pair[0], f"{family_model(tmp_path / 'phi', 'phi3 longrope')}:f32")
    model, tokens = reference(tmp_path / "phi"), list(b"This crosses 32 tokens")
    for _ in range(20):
        tokens.append(model(torch.tensor([tokens])).logits[0, -1].argmax().item())
    assert pair[1].complete(tokens[:-20], 20, model="phi").choices[0].text == text_of(tokens[-20:])


def test_three_nodes_fetch_each_byte_once_and_resume_after_a_kill(cluster, tmp_path):
    folder = tiny_llama(tmp_path / "deep", num_hidden_layers=24, hidden_size=128, intermediate_size=512)
    size = (folder / "model.safetensors").stat().st_size
    with Hub(folder) as hub:

        def start(name, *flags, **options):
            return cluster.start(
                name, "--memory", "1G", *flags, environment=hub.environment(tmp_path / name, name), **options
            )

        def kill_halfway(name, start):
            if hub.weight_bytes("c") > size / 6 and cluster["c"].process.poll() is None and not killed:
                killed.append(cluster["c"].process.kill())

        killed = []
        start("a"), start("b", join="a")
        cluster["a"].wait(lambda: len(cluster["a"].alive()) == 2, "b")
        start("c", "--model", f"{REPO}:f32", join="a").wait_covered(3)
        assert hub.weight_bytes() <= 1.1 * size
        assert all(0.25 < hub.weight_bytes(name) / size < 0.42 for name in "abc")

        ringlet("rm", REPO, "--url", cluster["a"].url)
        cluster["a"].wait(
            lambda: not list(cluster.folder.glob("*/cache/*/*")), "every node to delete its copy"
        )
        cluster["a"].stop(), cluster["b"].stop(), cluster["c"].stop()
        hub.sent.clear()
        hub.fault = kill_halfway
        assert start("c", "--model", f"{REPO}:f32").process.wait(60) == -9
        node = start("c")
        assert node.complete("Once", 20).choices[0].text == text_of(
            greedy(reference(folder), list(b"Once"), 20)
        )
        assert hub.weight_bytes() <= 1.1 * size


def test_one_node_with_the_hub_is_enough_and_a_gated_model_names_the_token(cluster, tiny, tmp_path):
    with Hub(tiny) as hub:
        offline = cluster.start(
            "a", environment=hub.environment(tmp_path / "a", "a") | {"HF_HUB_OFFLINE": "1"}
        )
        online = cluster.start(
            "b", "--model", f"{REPO}:f32", join="a", environment=hub.environment(tmp_path / "b", "b")
        )
        offline.wait_ready(2)
        assert offline.complete("Once", 9).choices[0].text == text_of(
            greedy(reference(tiny), list(b"Once"), 9)
        )
        assert hub.weight_bytes("a") == 0

        hub.fault = lambda name, start: 401
        result = ringlet("load", f"{REPO}:q8", "--url", online.url)
        assert (
            result.returncode == 1 and "Node b can't load it" in result.stderr and "HF_TOKEN" in result.stderr
        )


def test_a_folder_that_one_node_sees_is_served_by_both(cluster, tiny, tmp_path):
    (hidden := tmp_path / "hidden").mkdir()
    folder = shutil.copytree(tiny, hidden / "private")
    blind = ("unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(hidden))
    if not shutil.which("unshare") or subprocess.run([*blind, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a mount namespace")
    node = cluster.start("a", prefix=blind)
    cluster.start("b", "--model", f"{folder}:f32", join="a")
    cluster["b"].wait_ready(2)
    assert node.complete("Once", 20).choices[0].text == text_of(greedy(reference(tiny), list(b"Once"), 20))
    assert node.openai.chat.completions.create(
        model="private", messages=[{"role": "user", "content": "x"}], max_tokens=1
    )


def test_two_devices_in_one_node_share_a_model_that_fits_neither(cluster, tmp_path):
    folder = tiny_llama(tmp_path / "large", intermediate_size=8192)
    node = cluster.start("a", "--model", f"{folder}:f32", "--memory", "45M", environment=patched("gpus"))
    assert [stage["device"] for stage in node.wait_ready(2)["stages"]] == ["cuda:0", "cuda:1"]
    assert node.complete("Once", 9).choices[0].text == text_of(greedy(reference(folder), list(b"Once"), 9))


def test_models_take_turns_in_memory_and_are_remembered(cluster, tmp_path):
    first, second = (
        tiny_llama(tmp_path / name, seed, intermediate_size=4096)
        for seed, name in enumerate(["first", "second"])
    )
    node = cluster.start("a", "--memory", "40M")
    rows = load(node, first, "--dry-run").splitlines()
    assert [row.split()[0] for row in rows[2:]] == ["f32", "bf16", "q8", "q4"] and "a cpu 0-3" in rows[2]
    assert "no models" in ringlet("models", "--url", node.url).stdout

    load(node, f"{first}:f32"), load(node, f"{second}:f32")
    node.wait(lambda: states(node) == {"first": "standby", "second": "ready"}, "the first to give way")
    answer = node.complete("x", 9).choices[0].text
    assert answer == text_of(greedy(reference(first), list(b"x"), 9))
    ringlet("unload", "second", "--url", node.url)
    node.wait(lambda: states(node) == {"first": "ready"}, "the second to be unloaded")

    node.stop()
    node = cluster.start("a", "--memory", "40M")
    assert node.complete("x", 9).choices[0].text == answer
    listed = json.loads(ringlet("models", "--json", "--url", node.url).stdout)["models"]
    assert [(m["model"], m["precision"], m["state"]) for m in listed] == [
        ("first", "f32", "ready"),
        ("second", "f32", "unloaded"),
    ]
    assert node.complete("x", 9, model="second").choices[0].text != answer

    ringlet("rm", "second", "--url", node.url)
    with pytest.raises(openai.NotFoundError):
        node.complete("x", 1, model="second")
    node.wait(lambda: [path.name for path in node.home.glob("cache/*/*")] == ["first"], "the deletion")
    assert (second / "model.safetensors").exists()
    assert "no model 'second'" in ringlet("unload", "second", "--url", node.url).stderr


def test_a_load_that_does_not_fit_changes_nothing_and_its_advice_works(cluster, tmp_path):
    folder, node = (
        tiny_llama(tmp_path / "large", intermediate_size=8192),
        cluster.start("a", "--memory", "42M"),
    )
    assert "would fit as :bf16" in ringlet("load", f"{folder}:f32", "--url", node.url).stderr
    load(node, f"{folder}:bf16")
    plan = node.deployment()["plan"]
    assert "stays loaded" in ringlet("load", "large:f32", "--url", node.url).stderr
    assert node.complete("x", 2).choices and node.deployment()["plan"] == plan


def test_a_slow_download_shows_progress_and_nobody_is_declared_dead(cluster, tiny, tmp_path):
    with Hub(tiny) as hub, ThreadPoolExecutor() as threads:
        nodes = [
            cluster.start(n, join=n == "b" and "a", environment=hub.environment(tmp_path / n)) for n in "ab"
        ]
        nodes[0].wait(lambda: nodes[0].alive() == ["a", "b"], "both nodes")
        held = Safetensors(Folder(tiny)).entries["model.layers.3.input_layernorm.weight"].offset  # its first
        release = threading.Event()
        hub.fault = lambda name, start: None if start != held or release.wait(30) else 404
        loading = threads.submit(load, nodes[0], REPO)

        def stalled():  # for longer than any heartbeat may take
            return [
                stage
                for stage in nodes[0].deployment()["stages"]
                if stage["age_seconds"] > 6 and stage["loaded"] < 1
            ]

        assert nodes[0].wait(stalled, "the download to stall", 25)[0]["loaded"] > 0
        release.set()
        assert loading.result().count("100%") == 2
        assert not any("was lost" in node.log for node in nodes)
