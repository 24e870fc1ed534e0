"""Nodes and clients that come and go."""

import contextlib
import json
import socket

import openai
import psutil
import pytest

from cluster.cli.launch import Daemon
from tests.support.cluster import Cluster
from tests.support.hub import REPO, Hub
from tests.support.models import tiny_llama

ENDLESS = 100_000


@pytest.fixture(scope="module")
def pair(long_winded, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("pair")) as cluster:
        yield cluster.ring(long_winded, 2)


def wait_until_still(node):
    """No request, no page in use, and no stage has run a frame between two of its reports."""
    node.wait(
        lambda: not (d := node.deployment())["active_requests"] and not d["pages"]["used"],
        "the head to rest",
        20,
    )

    def next_reports():
        ages = [stage["age_seconds"] for stage in node.deployment()["stages"]]

        def look():
            stages = node.deployment()["stages"]
            return all(s["age_seconds"] > age for s, age in zip(stages, ages, strict=True)) and stages

        return [stage["frames"] for stage in node.wait(look, "a heartbeat")]

    assert next_reports() == next_reports()


@pytest.mark.parametrize("entry", [0, 1])
@pytest.mark.parametrize("stream", ["true", "false"])
def test_a_client_that_hangs_up_stops_its_work_on_every_stage(pair, entry, stream):
    node = pair[entry]
    connection = node.connect()
    body = f'{{"prompt": "x", "max_tokens": {ENDLESS}, "ignore_eos": true, "stream": {stream}}}'
    connection.request("POST", "/v1/completions", body)
    node.wait(lambda: node.deployment()["active_requests"] == 1, "the request to start")
    connection.close()
    wait_until_still(node)


def test_a_long_prompt_keeps_its_connection_alive_its_pages_cached_and_others_flowing(pair):
    node, prompt = pair[0], [7] * 130_000
    connection = node.connect()
    connection.request("POST", "/v1/completions", f'{{"prompt": {prompt}, "stream": true}}')
    response = connection.getresponse()
    assert response.readline() == b": working\n"
    assert node.complete("x", 5).usage.completion_tokens == 5
    assert node.deployment()["active_requests"] >= 1
    connection.close()
    wait_until_still(node)
    assert node.complete(prompt[:1000], 1).usage.prompt_tokens_details.cached_tokens == 992


def test_a_model_that_does_not_fit_waits_for_a_node_and_downloads_nothing(cluster, tmp_path):
    folder = tiny_llama(tmp_path / "large", num_hidden_layers=12, hidden_size=256, intermediate_size=1024)
    with Hub(folder) as hub:
        options = {"environment": hub.environment(tmp_path / "hub")}
        node = cluster.start("a", "--model", f"{REPO}:f32", "--memory", "40M", **options)
        with pytest.raises(
            openai.InternalServerError, match=r"needs .* bytes.*41943040 bytes.*would fit as :bf16"
        ) as caught:
            node.complete("x", 1)
        assert caught.value.status_code == 503 and node.deployment()["state"] == "waiting"
        assert all(start <= 8 for _, name, start, _ in hub.sent if name.endswith(".safetensors"))
        cluster.start("b", "--memory", "40M", join="a", **options)
        node.wait_ready(2)
        assert node.complete("x", 3).usage.completion_tokens == 3


def test_a_node_that_cannot_load_is_named_and_left_out(cluster, tiny):
    (cluster.folder / "a").mkdir()
    (cluster.folder / "a/cache").write_text("a file where the folder should be")
    cluster.start("a")
    node = cluster.start("b", "--model", tiny, join="a")
    (failure,) = node.wait(lambda: node.status()["nodes"][0]["failures"], "the failure")
    assert "can't store weights" in failure["reason"]
    assert node.complete("x", 3).usage.completion_tokens == 3


def test_daemons_on_one_host_with_no_flags_share_a_home_a_model_and_its_memory(tiny, tmp_path):
    flags = ("--host", "127.0.0.1", "--model", str(tiny), "--placement", "memory")
    with Daemon(tmp_path, *flags) as first, Daemon(tmp_path, *flags) as second:
        first.wait_ready(2)
        assert first.url != second.url and first.peer_address != second.peer_address
        assert (first.log + second.log).count("made a new cluster key") == 1
        nodes = first.status()["nodes"]
        assert len({node["id"] for node in nodes}) == len({node["name"] for node in nodes}) == 2
        assert (
            sum(node["devices"][0]["memory_budget"] for node in nodes) < 0.85 * psutil.virtual_memory().total
        )


def test_a_client_that_never_reads_holds_up_nobody(pair):
    node = pair[0]
    with contextlib.closing(node.connect()) as connection:
        connection.connect()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        body = {"prompt": "x", "n": 16, "max_tokens": ENDLESS, "ignore_eos": True, "stream": True}
        connection.request(
            "POST", "/v1/completions", json.dumps(body | {"logprobs": 20})
        )  # 900 bytes a token
        node.wait(lambda: node.deployment()["pages"]["used"] > 400, "more output than the sockets hold")
        assert all(other.complete("y", 20).usage.completion_tokens == 20 for other in pair)
    wait_until_still(node)


def test_too_many_waiting_requests_get_429(pair):
    node = pair[0]
    with contextlib.ExitStack() as stack:
        for sent in range(1, 64 + 256 + 1):
            connection = stack.enter_context(contextlib.closing(node.connect()))
            connection.request(
                "POST", "/v1/completions", f'{{"prompt": "x", "max_tokens": {ENDLESS}, "ignore_eos": true}}'
            )
            if sent % 32 == 0:  # on a busy machine, status would time out behind a larger burst
                node.wait(lambda sent=sent: node.deployment()["active_requests"] == sent, f"{sent} requests")
        for entry in pair:
            with pytest.raises(openai.RateLimitError) as caught:
                entry.complete("x", 1)
            assert caught.value.response.headers["Retry-After"] == "1"
    wait_until_still(node)


def test_a_chosen_api_key_is_needed_on_loopback_too(cluster):
    node = cluster.start("a", "--api-key", "chosen")
    status, reply = node.call("/v1/models")
    assert status == 401 and "ringlet key --api" in reply["error"]["message"]
    assert (
        node.call("/v1/models", headers={"Authorization": "Bearer chosen"})[0]
        == node.call("/health")[0]
        == 200
    )
