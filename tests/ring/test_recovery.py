"""An answer goes on, with no token lost or repeated, whatever happens to the other nodes."""

import contextlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.cluster import patched
from tests.support.hub import REPO, Hub
from tests.support.models import tiny_llama
from tests.support.network import Network

ENDLESS = 100_000


@pytest.fixture(autouse=True)
def leisure(monkeypatch):
    for name, value in patched("leisure").items():
        monkeypatch.setenv(name, value)


class Answers:
    """A greedy and a seeded answer that never end by themselves."""

    def __init__(self, node):
        self._node, self._done, self._texts = node, threading.Event(), {0: "", 1: ""}
        threads = ThreadPoolExecutor()
        streams = {t: node.complete("Once", ENDLESS, t, seed=7, stream=True) for t in self._texts}
        self._readers = [threads.submit(self._read, *item) for item in streams.items()]

    def _read(self, temperature, stream):
        with stream:
            while not self._done.is_set():
                self._texts[temperature] += next(stream).choices[0].text

    def wait(self, look, what):
        return self._node.wait(lambda: [r.result() for r in self._readers if r.done()] or look(), what)

    def outlive(self, stages):
        """Reads on into a new plan on that many stages."""

        def moved():
            found = self._node.deployment()
            return (found["state"], len(found["stages"]), found["active_requests"]) == ("ready", stages, 2)

        self.wait(moved, f"the answers to resume on {stages} stages")
        before = dict(self._texts)
        self.wait(
            lambda: all(len(self._texts[t]) > len(text) + 100 for t, text in before.items()), "more text"
        )

    def check(self):
        self._done.set()
        for reader in self._readers:
            reader.result()
        for temperature, text in self._texts.items():
            alone = ""
            with self._node.complete("Once", ENDLESS, temperature, seed=7, stream=True) as chunks:
                while len(alone) < len(text):
                    alone += next(chunks).choices[0].text
            assert alone[: len(text)] == text


def test_the_head_a_middle_and_the_last_stage_are_lost_in_turn_with_the_hub_gone(
    cluster, long_winded, tmp_path
):
    with Hub(long_winded) as hub:
        for name, memory in zip("eabcd", ["2G", "2400M", "2300M", "2200M", "1900M"], strict=True):
            flags = ("--memory", memory, *(("--model", f"{REPO}:q4") * (name == "d")))
            cluster.start(
                name, *flags, join=name != "e" and "e", environment=hub.environment(tmp_path / f"hub-{name}")
            )
        entry = cluster["e"]
        assert [stage["node"] for stage in entry.wait_covered(5)["stages"]] == list("abced")
    answers = Answers(entry)
    for left, victim, how in [
        (4, "a", signal.SIGKILL),
        (3, "c", signal.SIGKILL),
        (2, "d", signal.SIGTERM),
        (1, "b", signal.SIGSTOP),
    ]:
        answers.wait(lambda: entry.deployment()["covered"], "spare layers")
        cluster[victim].process.send_signal(how)
        answers.outlive(left)
    assert cluster["d"].process.wait(10) == 0
    answers.check()
    cluster["b"].process.send_signal(signal.SIGCONT)
    cluster.ready(2, "b", "e")
    entry.wait(lambda: entry.deployment()["pages"]["used"] == 0, "every page to be free")


def test_a_node_joins_a_busy_cluster_and_a_dead_entry_nodes_work_is_freed(cluster, long_winded):
    entry = cluster.start("a", "--model", long_winded, "--memory", "2G", environment=patched("impatience"))
    entry.wait_ready(1)
    answers = Answers(entry)
    newcomer = cluster.start("b", "--memory", "2G", join="a", environment=patched("impatience"))
    answers.outlive(2)
    answers.check()

    outsider = cluster.start("c", "--memory", "1M", join="a")
    outsider.wait_ready(2)
    stream, plan = outsider.complete("x", ENDLESS, stream=True), entry.deployment()["plan"]
    next(stream)
    outsider.process.kill()
    newcomer.wait(
        lambda: newcomer.alive() == ["a", "b"] and not newcomer.deployment()["pages"]["used"], "the pages"
    )
    assert entry.deployment()["plan"] == plan

    stream = entry.complete("x", ENDLESS, stream=True)
    entry.process.terminate()
    with pytest.raises(openai.APIError, match="node a is stopping"):
        list(stream)


def test_without_the_memory_an_answer_waits_for_it_and_then_says_what_is_missing(cluster, tmp_path):
    folder = tiny_llama(tmp_path / "large", intermediate_size=8192, max_position_embeddings=4096)
    entry = cluster.start(
        "a", "--model", f"{folder}:f32", "--memory", "48M", environment=patched("impatience")
    )
    spare = cluster.start("b", "--memory", "48M", join="a")
    entry.wait_ready(2)
    expected = entry.complete("x", 500).choices[0].text
    chunks = entry.complete("x", 500, stream=True)
    text = next(chunks).choices[0].text
    spare.process.send_signal(signal.SIGSTOP)
    entry.wait(lambda: entry.deployment()["state"] == "waiting", "the loss")
    spare.process.send_signal(signal.SIGCONT)
    assert text + "".join(chunk.choices[0].text for chunk in chunks) == expected

    chunks = entry.complete("x", 4000, stream=True)
    spare.process.kill()
    with pytest.raises(openai.APIError, match=r"does not fit: it needs .* and the cluster has 48\.0 MiB"):
        list(chunks)


def test_a_device_that_runs_out_of_memory_gets_less_and_the_answer_goes_on(cluster, long_winded, tmp_path):
    (room := tmp_path / "room").write_text("3")
    entry = cluster.start("a", "--model", long_winded, "--context", 32768, "--memory", "200M")
    cluster.start("b", "--memory", "1G", join="a", environment=patched("memory", ROOM=str(room)))

    def share():
        found = entry.deployment()
        layers = sum(stage["end"] - stage["start"] for stage in found["stages"] if stage["node"] == "b")
        return layers if found["state"] == "ready" else None

    assert entry.wait(share, "a plan that b can load") <= 3
    answers = Answers(entry)
    room.write_text(str(before := share() - 1))
    answers.wait(lambda: share() in range(before + 1), "b to hold less")
    answers.outlive(len(entry.deployment()["stages"]))
    answers.check()
    assert entry.status()["nodes"][1]["devices"][0]["memory_budget"] < 200 << 20


def test_each_side_of_a_partition_serves_and_then_they_merge(cluster, long_winded):
    with Network() as network, contextlib.ExitStack() as stack:
        a, b, c = (
            network.start(
                cluster, n, "--model", long_winded, "--memory", "2G", environment=patched("impatience")
            )
            for n in "abc"
        )
        a.wait_covered(3)
        stack.enter_context(a.host.entered())
        answers = Answers(a)
        c.host.drop('iifname "eth0"')
        answers.outlive(2)
        assert [stage["node"] for stage in c.wait_ready(1)["stages"]] == ["c"]
        with c.host.entered():
            assert c.complete("x", 5).usage.completion_tokens == 5
        c.host.drop()
        answers.outlive(3)
        answers.check()
        a.wait(
            lambda: len({d["plan"] for node in (a, b, c) for d in node.status()["deployments"]}) == 1,
            "one plan",
        )
