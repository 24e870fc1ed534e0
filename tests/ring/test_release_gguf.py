"""A GGUF with types that the last release holds as q8, and this code at their own size."""

import pytest

from tests.ring.test_release import lasting_files, post, texts, wait_for_model, write_identity
from tests.support.cluster import Cluster
from tests.support.ggml_rows import write_random_gguf
from tests.support.models import tiny_llama

NAME = "small"


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    root = tmp_path_factory.mktemp("gguf")
    folder = tiny_llama(root / "model", hidden_size=256, intermediate_size=256, head_dim=64)
    return write_random_gguf(folder, root / f"{NAME}.gguf", lambda name: "Q2_K" if "ffn" in name else "Q5_0")


def stored(node):
    """The bytes of the node's parts, by the name of their folder."""
    parts = list(node.home.glob("cache/weights-1/**/*.safetensors"))
    folders = {part.parent for part in parts}
    return {each.name: sum(part.stat().st_size for part in parts if part.parent == each) for each in folders}


def planned(deployment):
    return sum(stage["memory"] for stage in deployment["stages"])


def test_the_releases_parts_serve_on_until_the_model_is_loaded_afresh(release, gguf, tmp_path):
    with Cluster(tmp_path) as cluster:
        old = cluster.start("node", "--model", gguf, "--memory", "256M", prefix=release.prefix)
        memory = planned(wait_for_model(old, NAME, 1))
        answers = texts(old, NAME)
    before = lasting_files(old.home)
    with Cluster(tmp_path) as cluster:
        new = cluster.start("node", "--model", gguf, "--memory", "256M")
        assert planned(wait_for_model(new, NAME, 1)) == memory
        assert texts(new, NAME) == answers
        assert lasting_files(new.home).items() >= before.items()
        assert set(stored(new)) == {"gguf"}

        post(new, "/cluster/unload", {"model": NAME})
        assert post(new, "/cluster/load", {"model": str(gguf)})["precision"] == "gguf"
        sizes = stored(new)
        assert sizes["gguf2"] < 1.1 * gguf.stat().st_size < 0.7 * sizes["gguf"]
        assert memory - planned(wait_for_model(new, NAME, 1)) > 0.9 * (sizes["gguf"] - sizes["gguf2"])


@pytest.mark.parametrize("coordinator", ["old", "new"])
def test_a_node_of_the_release_gets_only_parts_that_it_can_read(release, gguf, tmp_path, coordinator):
    for name in ("old", "new"):
        write_identity(tmp_path / name, ("1" if name == coordinator else "2") * 16)
    with Cluster(tmp_path) as cluster:
        new = cluster.start("new", "--model", gguf, "--memory", "256M")
        wait_for_model(new, NAME, 1)
        compact_answers = texts(new, NAME)

        old = cluster.start("old", "--memory", "256M", join="new", prefix=release.prefix)
        old.wait(lambda: "gguf2" in old.log, "the release to find that it can't hold the model")
        assert [stage["node"] for stage in wait_for_model(old, NAME, 1)["stages"]] == ["new"]
        assert texts(old, NAME) == compact_answers
        assert stored(old) == {}

        post(new, "/cluster/unload", {"model": NAME})
        post(new, "/cluster/load", {"model": str(gguf)})
        for node in (old, new):
            assert wait_for_model(node, NAME, 2)["precision"] == "gguf"
        assert texts(old, NAME) == texts(new, NAME)
        assert set(stored(old)) == {"gguf"}
