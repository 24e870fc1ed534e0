"""A model that runs several times, on real daemons."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support.adapters import random_adapter
from tests.support.cluster import patched, ringlet
from tests.support.sentences import tiny_encoder
from topology.replicas import CROWD

ENDLESS = 100_000


def replicas(node, *stages, active=None):
    """Waits until the ready replicas have that many stages each, and that many requests."""

    def look():
        found = node.status()["deployments"]
        shapes = [(each["state"], len(each["stages"])) for each in found]
        has_requests = active in (None, [each["active_requests"] for each in found])
        return shapes == [("ready", count) for count in stages] and has_requests and found

    return node.wait(look, f"replicas on {stages} stages with {active} requests")


def read(stream, chunks, done):
    while not done.is_set():
        chunks.append(next(stream).choices[0].text)


def test_a_ring_is_divided_into_replicas_that_share_answers_and_outlive_each_other(
    cluster, long_winded, tmp_path
):
    a, *_ = cluster.ring(long_winded, 3, "--memory", "2G", environment=patched("leisure"))
    assert a.call("/cluster/load", {"model": "long", "replicas": 0})[0] == 400
    assert ringlet("load", "long", "--replicas", "3", "--url", a.url).returncode == 0
    found = replicas(a, 1, 1, 1)
    assert [each["replica"] for each in found] == [0, 1, 2]
    assert "long (replica 2)" in ringlet("ps", "--url", a.url).stdout
    (card,) = a.call("/api/ps")[1]["models"]
    assert card["size"] == sum(each["stages"][0]["memory"] for each in found)
    adapter = {"name": "code", "source": str(random_adapter(long_winded, tmp_path / "code"))}
    assert a.call("/cluster/adapters/load", adapter)[1]["state"] == "ready"

    entry, _, lost = (cluster[each["stages"][0]["node"]] for each in found)
    replicas(entry, 1, 1, 1)
    with contextlib.ExitStack() as stack:
        streams = [
            stack.enter_context(entry.complete("Once", ENDLESS, 1, seed=7, stream=True)) for _ in "abc"
        ]
        threads = stack.enter_context(ThreadPoolExecutor())
        done = threading.Event()
        stack.callback(done.set)
        answers = [[] for _ in streams]
        readers = [threads.submit(read, *each, done) for each in zip(streams, answers, strict=True)]
        replicas(entry, 1, 1, 1, active=[1, 1, 1])
        entry.wait(lambda: all(answers), "text from each replica")
        lost.process.kill()
        replicas(entry, 1, 1, active=[2, 1])
        resumed_at = max(map(len, answers))
        entry.wait(lambda: min(map(len, answers)) > resumed_at + 20, "more text")
    assert not any(reader.exception() for reader in readers)
    texts = ["".join(chunks) for chunks in answers]
    assert all(text.startswith(min(texts, key=len)) for text in texts)

    assert entry.call("/cluster/load", {"model": "long", "replicas": 1})[0] == 200
    replicas(entry, 2)


def test_auto_adds_a_replica_for_a_crowd_and_a_conversation_stays_where_its_prefix_is(cluster, long_winded):
    flags = ("--memory", "2G", "--placement", "auto", "--kv-disk", "0")
    options = {"environment": patched("leisure", "speed", SPEED="1e11")}
    a = cluster.start("a", *flags, "--model", long_winded, **options)
    cluster.start("b", *flags, join="a", **options)
    (first,) = replicas(a, 1)
    prompt = list(range(40, 240))
    with contextlib.ExitStack() as stack:
        for _ in range(CROWD):
            stack.enter_context(a.complete("Once", ENDLESS, stream=True))
        assert replicas(a, 1, 1, active=[CROWD, 0])[0]["plan"] == first["plan"]
        a.complete(prompt, 1)
    replicas(a, 1, 1, active=[0, 0])
    assert a.complete([*prompt, 50], 1).usage.prompt_tokens_details.cached_tokens >= 192
    assert any("has 2 replicas ready" in event["text"] for event in a.call("/cluster/events")[1]["events"])
    a.call("/cluster/unload", {"model": "long"})
    a.wait(lambda: not a.status()["deployments"], "both replicas to end")


def test_a_sentence_model_runs_as_often_as_the_flag_says(cluster, tmp_path):
    a = cluster.start("a", "--memory", "1G", "--model", tiny_encoder(tmp_path / "encoder"), "--replicas", "2")
    cluster.start("b", "--memory", "1G", join="a")
    before = [each["stages"][0]["frames"] for each in replicas(a, 1, 1)]
    body = {"input": ["a short text"] * 24}
    with ThreadPoolExecutor() as threads:
        replies = list(threads.map(lambda _: a.call("/v1/embeddings", body), range(2)))
    assert [len(reply["data"]) for _, reply in replies] == [24, 24]
    a.wait(
        lambda: all(
            each["stages"][0]["frames"] > old for each, old in zip(replicas(a, 1, 1), before, strict=True)
        ),
        "frames on both replicas",
    )
