"""Ollama's official client, and our own commands, manage the models of two nodes."""

import json
import os
import socket
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import ollama
import psutil
import pytest

from tests.support.cluster import Cluster, ringlet
from tests.support.dialects import USER
from tests.support.ggufs import write_gguf
from tests.support.hub import REPO, Hub
from tests.support.models import SMOL
from tests.support.other_programs import contents, ollama_model

GREEDY = {"temperature": 0, "num_predict": 6}


@pytest.fixture(scope="module")
def hub(tiny):
    with Hub(tiny) as server:
        yield server


@pytest.fixture(scope="module")
def pair(hub, tmp_path_factory):
    """Each has an Ollama folder of its own."""
    folder = tmp_path_factory.mktemp("managing")
    with Cluster(folder) as nodes:
        for name in "ab":
            own = {"HOME": str(folder), "OLLAMA_MODELS": str(folder / f"ollama-{name}")}
            environment = hub.environment(folder / "hub-cache") | own
            nodes.start(name, "--memory", "1G", join=name == "b" and "a", environment=environment)
        for name in "ab":
            nodes[name].wait(lambda name=name: len(nodes[name].alive()) == 2, "both nodes")
        yield nodes


@pytest.fixture
def clients(pair):
    with ollama.Client(pair["a"].url, timeout=120) as a, ollama.Client(pair["b"].url, timeout=120) as b:
        yield a, b
        for card in a.list().models:
            a.delete(card.model)
    pair["a"].wait(lambda: not pair["a"].status()["deployments"] and not stored(pair), "the weights to go")


def stored(pair):
    walked = os.walk(pair.folder)  # which, unlike a glob, outlasts a folder that is being deleted
    return [
        Path(folder, name) for folder, _, files in walked for name in files if name.endswith(".safetensors")
    ]


def names(client):
    return [card.model for card in client.list().models]


def refusal(call, *arguments):
    with pytest.raises(ollama.ResponseError) as caught:
        call(*arguments)
    return caught.value.status_code, caught.value.error


def test_pull_downloads_with_progress_and_loads_nothing(pair, hub, clients):
    a, b = clients
    typed = f"hf.co/{REPO}"
    first, *steps, last = a.pull(typed, stream=True)
    done = [step.completed for step in steps]
    assert (first.status, last.status) == ("pulling manifest", "success")
    assert done == sorted(done) and (done[0], done[-1]) == (0, steps[-1].total) and len(stored(pair)) == 5
    assert names(b) == [typed] and not pair["b"].status()["deployments"]
    downloaded = hub.weight_bytes()
    assert (
        pair["a"].call("/api/pull", {"model": typed})[1]["status"] == "success"
    )  # one line, as a whole reply
    assert b.chat(typed, [USER], options=GREEDY).eval_count
    assert hub.weight_bytes() < 1.1 * downloaded  # only headers are read again
    assert [card.model for card in b.ps().models] == [typed]


def test_a_pull_that_fails_says_why_and_the_next_goes_on(hub, clients):
    a, _ = clients
    status, message = refusal(a.pull, "smolm2:135m")
    assert status == 404 and "Did you mean smollm2:135m?" in message and not names(a)
    hub.fault = lambda name, start: 404 if start > 5000 and name.endswith(".safetensors") else None
    try:
        assert "can't download" in refusal(lambda: list(a.pull(REPO, stream=True)))[1]
    finally:
        hub.fault = lambda name, start: None
    assert a.pull(REPO).status == "success"


def test_the_weights_stay_for_as_long_as_any_name_does(pair, clients):
    a, b = clients
    a.pull(REPO)
    answer = a.chat(REPO, [USER], options=GREEDY).message.content
    assert a.copy("TINY", "pet:latest").status == b.copy("pet", "me/pet:v2").status == "success"
    assert b.delete(REPO).status == "success" and names(a) == ["pet", "me/pet:v2"]
    assert refusal(a.show, REPO)[0] == refusal(a.delete, REPO)[0] == refusal(a.copy, "absent", "x")[0] == 404
    assert {refusal(a.copy, "pet", bad)[0] for bad in ("", "a b", "../x", "x:q4")} == {400}
    assert {refusal(a.delete, empty)[0] for empty in (" ", ":latest", ":q8")} == {400}
    assert pair["b"].call("/cluster/load", {"model": "pet", "context": 256})[0] == 200
    assert b.chat("Pet", [USER], options=GREEDY).message.content == answer
    assert names(b) == [REPO, "pet", "me/pet:v2"]
    status, reply = pair["b"].call("/cluster/remove", {"model": REPO.partition("/")[2]})
    assert status == 404 and f"Did you mean {REPO}?" in reply["error"]["message"]
    assert pair["b"].call("/cluster/remove", {"model": "pet"})[1]["model"] == "pet"
    assert names(b) == [REPO, "me/pet:v2"]
    pair["a"].wait(lambda: names(a) == names(b), "the other node to hear of it")


def test_managing_needs_the_token_where_loading_does(pair, clients):
    clients[0].pull(REPO)
    body = {"model": REPO, "source": REPO, "destination": "x"}
    routes = {"/cluster/remove": "POST", "/api/pull": "POST", "/api/copy": "POST", "/api/delete": "DELETE"}
    for path, method in routes.items():
        assert pair["a"].call(path, body, {"Origin": "https://site.example"}, method)[0] == 403
    assert names(clients[0]) == [REPO]


def test_keep_alive_holds_on_every_node_until_a_request_changes_it(pair, clients):
    a, b = clients

    def seconds_left(client):
        return [(card.expires_at - datetime.now(UTC)).total_seconds() for card in client.ps().models]

    a.pull(REPO)
    a.chat(REPO, [USER], options=GREEDY, keep_alive="1h")
    b.chat(REPO, [USER], options=GREEDY)
    pair["b"].wait(lambda: 3400 < sum(seconds_left(b)) <= 3600, "an hour")
    b.generate(REPO, keep_alive=-1)
    pair["a"].wait(lambda: sum(seconds_left(a)) > 1e9, "no end")
    for client in (a, b):
        assert client.chat(REPO, [USER], options=GREEDY, keep_alive=0).done
        pair["a"].wait(lambda: not a.ps().models and not b.ps().models, "it to be unloaded")


def test_a_model_in_ollamas_folder_is_served_on_both_nodes_and_never_deleted(
    pair, hub, clients, tiny, tmp_path
):
    a, b = clients
    root = pair.folder / "ollama-a"
    gguf = tmp_path / "plain.gguf"
    write_gguf(tiny, gguf, "Q8_0", {"tokenizer.ggml.pre": "default"})  # as `ollama create` writes it
    manifest = "registry.ollama.ai/library/pet/latest"
    ollama_model(root, manifest, gguf, system="Be a cat", params=GREEDY)
    requests = hub.requests
    (tmp_path / "cut.gguf").write_bytes(gguf.read_bytes()[:99])
    ollama_model(root, "registry.ollama.ai/library/cut/latest", tmp_path / "cut.gguf")
    assert refusal(a.pull, "cut")[0] == 400
    a.pull("pet:latest")
    pair["a"].call("/cluster/load", {"model": str(gguf)})

    def as_plain(system):
        return a.chat("plain", [{"role": "system", "content": system}, USER], options=GREEDY)

    answer = b.chat("pet", [USER])
    assert (answer.message, answer.eval_count) == (as_plain("Be a cat").message, 6)
    assert [len(d["stages"]) for d in pair["b"].status()["deployments"] if d["model"] == "pet"] == [2]
    ollama_model(root, manifest, gguf, system="Be a large dog", params=GREEDY)
    a.pull("pet")
    through_openai = pair["b"].openai.chat.completions.create(model="pet", messages=[USER])
    assert through_openai.usage.prompt_tokens == as_plain("Be a large dog").prompt_eval_count
    assert b.pull("pet").status == "success"  # b's own folder lacks it
    before = contents(root)
    b.delete("pet")
    pair["a"].wait(lambda: not any("pet" in path.parts for path in stored(pair)), "our own copy to go")
    assert contents(root) == before and hub.requests == requests


def test_the_commands(pair, hub, clients):
    def command(*arguments):
        result = ringlet(*arguments, RINGLET_URL=pair["a"].url)
        assert "Traceback" not in result.stderr
        return result

    assert command("pull", f"https://huggingface.co/{REPO}:q4").stdout == f"{REPO} is pulled.\n"
    assert "unloaded" in command("list").stdout and "No model is loaded" in command("ps").stdout
    assert command("run", "tiny", "Hi", "--max-tokens", 3).returncode == 0
    assert command("ps").stdout.splitlines()[1].split()[:4] == [REPO, "q4", "512", "ready"]
    assert f"Did you mean {REPO}?" in command("pull", "test/tinny").stderr
    assert "its search is unavailable" in command("search", "smollm2").stdout
    found = {model["model"]: model for model in json.loads(command("search", "--json").stdout)["models"]}
    assert found["smollm2:135m"]["fits"] and not found["qwen3:8b"]["fits"]
    speeds = [found[f"smollm2:{size}"]["predicted_tokens_per_second"] for size in ("135m", "360m")]
    assert speeds[0] > speeds[1] > 0


def test_run_with_no_node_and_no_model_prints_an_answer_and_leaves_no_node(smol, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        url = f"127.0.0.1:{unused.getsockname()[1]}"
    home = str(tmp_path / "home")
    variables = {"RINGLET_HOST": "127.0.0.1", "RINGLET_NO_MDNS": "1", "RINGLET_PEER_PORT": "0"}
    variables |= {"RINGLET_THREADS": "1", "OLLAMA_MODELS": str(tmp_path)}
    asked = ["smollm2:135m", "What is the capital of France?", "--temperature", "0", "--max-tokens", "12"]
    result = subprocess.run(
        [Path(sys.executable).with_name("ringlet"), "run", *asked, "--url", url, "--home", home],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
        env=os.environ | variables,
    )
    assert (result.returncode, result.stdout) == (0, "The capital of France is Paris.\n"), result.stderr
    assert not any(home in (process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"]))
    (record,) = json.loads((tmp_path / "home/models/0.json").read_text())["models"]
    assert (record["name"], record["unloaded"]) == (SMOL, True)
