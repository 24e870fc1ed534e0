"""`--split tensors` on real daemons."""

import contextlib
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

from tests.ring.test_images import ask
from tests.ring.test_release import PROMPT, post
from tests.support.adapters import random_adapter
from tests.support.cluster import ringlet
from tests.support.families import family_model
from tests.support.models import text_of
from tests.support.vision import Reference, picture, seeing_model


def answer(node):
    """The text with its logprobs, which show any change in the logits, and the tokens from the prefix cache."""
    reply = node.complete(PROMPT * 2, 20, logprobs=1)
    choice = reply.choices[0]
    return (choice.text, choice.logprobs.token_logprobs), reply.usage.prompt_tokens_details.cached_tokens


def wait_for_stages(node, *sizes):
    """Waits until the deployment's stages have so many members, in any order."""

    def look():
        found = node.deployment()
        members = sorted(len(stage["members"]) for stage in found["stages"])
        return found["state"] == "ready" and members == sorted(sizes) and found

    return node.wait(look, f"stages of {sizes} members")


def test_a_group_gives_one_nodes_answers_through_losses_and_changes(cluster, tiny):
    a = cluster.start("a", "--model", f"{tiny}:q4", "--split", "tensors")
    alone = wait_for_stages(a, 1)
    assert alone["split"] == "layers" and "since fewer than two nodes" in alone["reason"]
    expected, _ = answer(a)
    long_text = a.complete(PROMPT, 120).choices[0].text

    cluster.start("b", join="a", environment={"SPEED": "2e10"})
    cluster.start("c", join="a")
    grouped = wait_for_stages(a, 3)
    (stage,) = grouped["stages"]
    assert grouped["split"] == "tensors" and stage["node"] == stage["members"][0]["node"] == "a"
    assert sorted(stage["shares"]) == [0.25, 0.25, 0.5]
    assert answer(a) == (expected, 0)
    assert answer(cluster["b"]) == (expected, 64)
    assert "a + " in ringlet("status", "--url", a.url).stdout
    links = [link for node in a.status()["nodes"] for link in node["links"]]
    assert sum(bool(link["exchange_ms"] and link["bytes_per_second"]) for link in links) == 3

    stream = iter(a.complete(PROMPT, 120, stream=True))
    pieces = [next(stream)]
    cluster["c"].process.kill()
    assert "".join(chunk.choices[0].text for chunk in [*pieces, *stream] if chunk.choices) == long_text
    wait_for_stages(a, 2)
    assert answer(a)[0] == expected

    post(a, "/cluster/load", {"model": tiny.name, "split": "auto"})
    assert wait_for_stages(a, 1, 1)["split"] == "layers"
    assert ringlet("load", tiny.name, "--split", "tensors", "--url", a.url).returncode == 0
    wait_for_stages(a, 2)
    a.process.kill()
    assert answer(cluster["b"])[0] == expected


def test_a_group_shares_a_ring_with_another_backend_and_stores_only_shares(cluster, tmp_path):
    a = cluster.start("a", "--memory", "1G")
    cluster.start("b", "--memory", "1G", join="a")
    cluster.start("c", "--memory", "1G", "--kernels", "torch", join="a")
    a.wait(lambda: len(a.alive()) == 3, "all nodes")
    folder = family_model(tmp_path / "mixture", "mixtral")
    post(a, "/cluster/load", {"model": f"{folder}:f32", "split": "tensors"})
    assert wait_for_stages(a, 2, 1)["reason"] == "split by layers and tensors"
    assert all(list(cluster[name].home.rglob("layer-*-share1-*.safetensors")) for name in "ab")
    text = a.complete(PROMPT, 12).choices[0].text
    post(a, "/cluster/load", {"model": "mixture", "split": "layers"})
    wait_for_stages(a, 1, 1, 1)
    assert a.complete(PROMPT, 12).choices[0].text == text


def test_two_groups_on_the_same_nodes_serve_adapters_drafts_and_recurrent_layers_at_once(
    cluster, tiny, tmp_path
):
    hybrid = family_model(tmp_path / "hybrid", "qwen3_5")
    adapter = random_adapter(tiny, tmp_path / "adapter")
    models = ("--model", f"{tiny}:q8", "--model", f"{hybrid}:q8", "--draft", tiny, "--memory", "1G")
    a = cluster.start("a", *models, "--adapter", f"tuned={adapter}", "--split", "tensors")

    def texts(members):
        def is_ready():
            found = [
                (d["state"], [len(s["members"]) for s in d["stages"]]) for d in a.status()["deployments"]
            ]
            return found == [("ready", [members])] * 2

        a.wait(is_ready, f"both models on {members} nodes")
        with ThreadPoolExecutor(3) as threads:
            replies = threads.map(
                lambda name: a.complete(PROMPT, 24, model=name), (tiny.name, "tuned", "hybrid")
            )
            return [reply.choices[0].text for reply in replies]

    alone = texts(1)
    cluster.start("b", "--memory", "2G", join="a")
    assert texts(2) == alone and len(set(alone)) == 3


def test_a_group_sees_images_whose_features_are_added_to_its_layers(cluster, tmp_path):
    folder = seeing_model(tmp_path / "seer", "qwen3_vl")
    a = cluster.start("a", "--model", f"{folder}:f32", "--split", "tensors")
    cluster.start("b", join="a")
    wait_for_stages(a, 2)
    parts = [picture(40, 24), "What is it?"]
    expected, _ = Reference("qwen3_vl", folder).greedy(parts, 4)
    assert ask(a, parts, 4).choices[0].message.content == text_of(expected)
    assert a.deployment()["split"] == "tensors"


def test_a_node_of_the_release_is_never_given_a_group(cluster, release, tiny):
    new = cluster.start("new", "--model", f"{tiny}:q8", "--split", "tensors")
    cluster.start("b", join="new")
    wait_for_stages(new, 2)
    expected, _ = answer(new)
    old = cluster.start("old", join="new", prefix=release.prefix)
    assert wait_for_stages(new, 1, 1, 1)["split"] == "layers"
    assert old.complete(PROMPT * 2, 20).choices[0].text == expected[0]


def test_the_group_port_admits_no_caller_without_the_key(cluster):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    node = cluster.start("a", "--group-port", port)
    assert node.alive() == ["a"]
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    received = b""
    connection = context.wrap_socket(socket.create_connection(("127.0.0.1", port), 30))
    with connection, contextlib.suppress(ssl.SSLError, ConnectionError):
        connection.sendall(b"\1\0\0\0" + b"probe".ljust(64, b"\0"))
        received = connection.recv(1)
    assert received == b""
    assert node.alive() == ["a"]
