"""A node leaves, or gives its memory back, and no request fails."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from typer.testing import CliRunner

from cluster.api.ollama.routes import NEVER
from cluster.cli.main import app
from cluster.config.storage import write_record
from cluster.protocol.errors import SetupError
from tests.support.cluster import patched


@pytest.fixture(autouse=True)
def leisure(monkeypatch):
    for name, value in patched("leisure").items():
        monkeypatch.setenv(name, value)


def command(name, node):
    return CliRunner().invoke(app, [name, "--url", node.url], catch_exceptions=False).stdout


def text(node, tokens=10):
    return node.complete("Once", tokens, 1, seed=7).choices[0].text


def joined(chunks):
    return "".join(chunk.choices[0].text for chunk in chunks)


def holders(node):
    return [stage["node"] for stage in node.deployment()["stages"]]


class Load:
    """Clients that send one request after another. On the way out, each answer must have been the same."""

    def __init__(self, node, expected):
        self._node = node
        self._expected = expected
        self._done = threading.Event()
        self._texts = []

    def __enter__(self):
        threads = ThreadPoolExecutor()
        self._clients = [threads.submit(self._ask) for _ in range(2)]
        self.wait_for_more()
        return self

    def __exit__(self, *_):
        self._done.set()
        for client in self._clients:
            client.result()
        assert set(self._texts) == {self._expected}

    def wait_for_more(self):
        enough = len(self._texts) + 2
        self._node.wait(lambda: len(self._texts) >= enough or any(c.done() for c in self._clients), "answers")

    def _ask(self):
        while not self._done.is_set():
            self._texts.append(text(self._node))


def test_the_head_drains_resumes_and_leaves_under_load(cluster, long_winded):
    laptop = cluster.start("laptop", "--model", long_winded, "--context", 4096, "--memory", "2G")
    desk = cluster.start("desk", "--memory", "1G", join="laptop")
    cluster.ready(2, "laptop", "desk")
    assert holders(desk) == ["laptop", "desk"]
    short = text(desk)
    long = text(desk, 100)
    with Load(desk, short), Load(laptop, short) as own_load:
        assert "long now runs on desk." in command("drain", laptop)
        own_load.wait_for_more()
    assert holders(desk) == ["desk"]
    assert desk.deployment()["left_out"][0]["reason"] == "it is draining"
    assert [node["draining"] for node in desk.status()["nodes"]] == [False, True]
    assert "draining" in command("status", desk)

    command("resume", laptop)
    cluster.ready(2, "laptop", "desk")
    with Load(desk, short) as load:
        chunks = laptop.complete("Once", 100, 1, seed=7, stream=True)
        command("drain", laptop)
        laptop.process.kill()
        assert joined(chunks) == long
        load.wait_for_more()


def test_a_drain_that_the_others_cannot_take_says_so_and_later_hands_over_the_kv(cluster, long_winded):
    laptop = cluster.start("laptop", "--model", long_winded, "--context", 4096, "--memory", "1G")
    laptop.wait_ready(1)
    prompt = list(range(10, 210))
    expected = laptop.complete(prompt, 8).choices[0].text
    with pytest.raises(SetupError, match="The other nodes can't hold long, so it still runs here"):
        command("drain", laptop)
    assert text(laptop)

    desk = cluster.start("desk", "--memory", "1G", join="laptop")
    laptop.wait(lambda: len(laptop.alive()) == 2, "the other node")
    assert "long now runs on desk." in command("drain", laptop)
    laptop.process.kill()
    answer = desk.complete(prompt, 8)
    assert answer.choices[0].text == expected
    assert answer.usage.prompt_tokens_details.cached_tokens == 192


def test_sigterm_lets_an_answer_end_and_an_idle_node_does_not_drain(cluster, long_winded):
    environment = patched("long_grace")
    a, b = cluster.ring(long_winded, 2, "--context", 4096, environment=environment)
    expected = text(a, 100)
    chunks = b.complete("Once", 100, 1, seed=7, stream=True)
    b.process.terminate()
    assert joined(chunks) == expected
    assert b.process.wait(60) == 0
    a.wait_ready(1)
    a.process.terminate()
    assert a.process.wait(60) == 0
    assert "Draining" not in a.log


def test_an_idle_model_is_unloaded_for_any_of_its_nodes_and_a_request_loads_it_again(cluster, tiny):
    head = cluster.start("head", "--memory", "2G")
    laptop = cluster.start("laptop", "--memory", "1G", "--idle-unload", "1s", join="head")
    head.wait(lambda: len(head.alive()) == 2, "the other node")
    assert head.call("/cluster/load", {"model": str(tiny)})[1]["stages"] == 2
    expected = text(head)

    def is_freed():
        return not any(device["memory_used"] for node in head.status()["nodes"] for device in node["devices"])

    head.wait(is_freed, "the memory to be freed")
    assert text(laptop) == expected
    assert "since it has been idle for 1 s" in head.log

    head.call("/api/generate", {"model": "tiny", "keep_alive": -1})
    (running,) = head.wait(lambda: head.call("/api/ps")[1]["models"], "the model")
    assert running["expires_at"] == NEVER


def test_a_coordinator_of_the_last_release_moves_a_draining_nodes_layers(cluster, release, tiny):
    write_record(cluster.folder / "old/identities/0.json", 1, id="0" * 16)  # the lowest id coordinates
    cluster.start("old", "--model", tiny, "--memory", "1G", prefix=release.prefix)
    new = cluster.start("new", "--memory", "1G", join="old")
    cluster.ready(2, "old", "new")
    expected = text(new)
    assert "tiny now runs on old." in command("drain", new)
    assert text(new) == expected
