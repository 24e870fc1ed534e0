"""A conversation's KV outlives a lost stage, a join and a restart, and a damaged store changes no answer."""

import random
import stat

import pytest

from tests.support.cluster import ringlet
from tests.support.families import family_model
from tests.support.models import greedy, reference, text_of

TOKENS = 20
PROMPT = "".join(random.Random(0).choices("abcdefgh ", k=1500))
CACHED = 1488


def stored(node):
    return sorted(path for path in node.home.glob("cache/kv-2/*/*") if path.suffix != ".partial")


def layers_stored(node):
    """For each key, the layers that the node holds."""
    masks = {}
    for path in stored(node):
        masks[path.stem] = masks.get(path.stem, 0) | int(path.suffix[1:], 16)
    return masks


def wait_for_copies(nodes):
    """Waits until the loss of any one node would leave every record somewhere."""

    def holdings(some):
        masks = {}
        for node in some:
            for key, mask in layers_stored(node).items():
                masks[key] = masks.get(key, 0) | mask
        return masks

    def is_copied():
        everything = holdings(nodes)
        survivors = ([node for node in nodes if node is not lost] for lost in nodes)
        return len(everything) >= CACHED // 16 and all(holdings(some) == everything for some in survivors)

    nodes[0].wait(is_copied, "every record to be on two nodes")


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4 moe"])
def test_the_next_turn_is_cached_whatever_happens_to_the_ring(cluster, tmp_path, family):
    folder = family_model(tmp_path / "model", family, max_position_embeddings=4096)
    expected = text_of(greedy(reference(folder), list(PROMPT.encode()), TOKENS))

    def cached_tokens(node):
        reply = node.complete(PROMPT, TOKENS)
        assert reply.choices[0].text == expected
        return reply.usage.prompt_tokens_details.cached_tokens

    def restart(*names, flags=()):
        for name in names:
            cluster[name].stop()
        nodes = [cluster.start(name, *flags, join=name != names[0] and names[0]) for name in names]
        nodes[0].wait_covered(len(names))
        return nodes

    a, b = cluster.ring(f"{folder}:f32", 2)
    a.wait_covered(2)
    assert cached_tokens(a) == 0
    wait_for_copies([a, b])
    assert {stat.S_IMODE(path.stat().st_mode) for path in stored(a)} == {0o600}

    c = cluster.start("c", join="a")
    a.wait_covered(3)
    assert cached_tokens(c) == CACHED
    wait_for_copies([a, b, c])

    head, *others = (stage["node"] for stage in a.deployment()["stages"])
    cluster[head].process.kill()
    cluster[others[0]].wait_covered(2)
    assert cached_tokens(cluster[others[0]]) == CACHED

    nodes = restart(*others)
    assert cached_tokens(nodes[0]) == CACHED

    for node in nodes:
        node.stop()
        for path in stored(node)[::3]:
            data = bytearray(path.read_bytes())
            path.write_bytes(data[: len(data) // 2] if data[-1] % 2 else data[:-9] + bytes(9))
    nodes = restart(*others)
    assert cached_tokens(nodes[0]) < CACHED

    assert ringlet("rm", folder.name, "--url", nodes[0].url).returncode == 0
    nodes[0].wait(lambda: not any(map(stored, nodes)), "the stores to be emptied")


def test_with_no_disk_for_it_a_node_keeps_none_and_deletes_what_it_had(cluster, tmp_path):
    (node,) = cluster.ring(str(family_model(tmp_path / "model", "llama")), 1)
    text = node.complete(PROMPT[:200], TOKENS).choices[0].text
    node.wait(lambda: len(stored(node)) >= 12, "the prompt's pages to be stored")
    node.stop()

    node = cluster.start("a", "--kv-disk", "0")
    reply = node.complete(PROMPT[:200], TOKENS)
    assert (reply.choices[0].text, reply.usage.prompt_tokens_details.cached_tokens) == (text, 0)
    node.stop()
    assert not stored(node)


def test_a_node_that_joins_without_layers_gets_its_copy_after_the_next_turn(cluster, tmp_path):
    folder = family_model(tmp_path / "model", "llama", max_position_embeddings=4096)
    (a,) = cluster.ring(str(folder), 1, "--placement", "auto")
    text = a.complete(PROMPT, TOKENS).choices[0].text
    b = cluster.start("b", "--placement", "auto", join="a")
    a.wait(lambda: len(a.alive()) == 2, "the join")
    a.wait_covered(1)
    a.wait(lambda: a.complete(PROMPT, TOKENS) and len(stored(b)) >= CACHED // 16, "the copies")
    wait_for_copies([a, b])
    a.process.kill()
    reply = b.complete(PROMPT, TOKENS)
    assert (reply.choices[0].text, reply.usage.prompt_tokens_details.cached_tokens) == (text, CACHED)


@pytest.mark.parametrize("lost", [0, 1])
def test_a_survivor_reads_none_of_the_layers_that_it_keeps(cluster, tmp_path, lost):
    folder = family_model(tmp_path / "model", "llama", max_position_embeddings=4096)
    nodes = cluster.ring(f"{folder}:f32", 2)
    stages = nodes[0].wait_covered(2)["stages"]
    victim = cluster[stages[lost]["node"]]
    survivor = cluster[stages[1 - lost]["node"]]
    text = survivor.complete(PROMPT, TOKENS).choices[0].text
    wait_for_copies(nodes)
    for path in stored(survivor):
        has_layer_0 = int(path.suffix[1:], 16) & 1
        if has_layer_0 == lost:  # the file is of the survivor's own layers
            path.write_bytes(bytes(path.stat().st_size))
    victim.process.kill()
    survivor.wait_ready(1)
    reply = survivor.complete(PROMPT, TOKENS)
    assert (reply.choices[0].text, reply.usage.prompt_tokens_details.cached_tokens) == (text, CACHED)
