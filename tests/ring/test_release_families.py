"""Models that the last release computes otherwise: a family that has become native, and an untied head."""

import pytest

from tests.ring.test_release import PROMPT, post, text, wait_for_model, write_identity
from tests.support.families import family_model
from tests.support.models import edit_config, greedy, reference, text_of, tiny_llama

TOKENS = 20


def answer(node, model):
    return text(node, model, max_tokens=TOKENS)


def right_answer(folder):
    return text_of(greedy(reference(folder), list(PROMPT.encode()), TOKENS))


def engine_of(node, model):
    listed = node.call("/cluster/models")[1]["models"]
    return next(each["engine"] for each in listed if each["model"] == model)


def stored_parts(home):
    return {path: path.stat().st_mtime_ns for path in home.glob("cache/weights-1/**/*.safetensors")}


def test_a_home_of_the_release_keeps_its_engine_and_its_parts_but_not_a_wrong_head(
    cluster, release, tmp_path
):
    ministral = family_model(tmp_path / "ministral", "ministral3")
    untied = tiny_llama(tmp_path / "untied")
    edit_config(untied, lambda config: config.update(tie_word_embeddings=True))
    flags = ("--model", f"{ministral}:f32", "--model", f"{untied}:f32")
    old = cluster.start("node", *flags, prefix=release.prefix)
    assert answer(old, "ministral") == right_answer(ministral)
    assert answer(old, "untied") != right_answer(untied)
    old.stop()
    before = stored_parts(old.home)

    new = cluster.start("node", *flags)
    assert answer(new, "ministral") == right_answer(ministral)
    assert answer(new, "untied") == right_answer(untied)
    assert engine_of(new, "ministral") == "transformers"
    assert [path.name for path, _ in stored_parts(new.home).items() - before.items()] == [
        "head-untied.safetensors"
    ]

    post(new, "/cluster/remove", {"model": "ministral"})
    post(new, "/cluster/load", {"model": f"{ministral}:f32"})
    assert answer(new, "ministral") == right_answer(ministral)
    assert engine_of(new, "ministral") == "native"


@pytest.mark.parametrize("coordinator", ["old", "new"])
def test_a_ring_never_mixes_the_two_engines(cluster, release, tmp_path, coordinator):
    before = family_model(tmp_path / "before", "ministral3")
    beside = family_model(tmp_path / "beside", "ministral")
    for name in ("old", "new"):
        write_identity(tmp_path / name, ("1" if name == coordinator else "2") * 16)
    new = cluster.start("new", "--model", f"{before}:f32", "--placement", "memory")
    wait_for_model(new, "before", 1)
    old = cluster.start("old", join="new", prefix=release.prefix)
    new.wait(lambda: len(new.status()["nodes"]) == 2, "the older node")

    # A model that is loaded beside an older node gets the engine that both have.
    post(new, "/cluster/load", {"model": f"{beside}:f32"})
    wait_for_model(new, "beside", 2)
    assert (engine_of(new, "before"), engine_of(new, "beside")) == ("native", "transformers")
    for node in (old, new):
        assert answer(node, "beside") == right_answer(beside)
        assert answer(node, "before") == right_answer(before)
    assert [stage["node"] for stage in wait_for_model(new, "before", 1)["stages"]] == ["new"]

    # An older coordinator plans it afresh on both nodes, and the newer one refuses that.
    post(new, "/cluster/unload", {"model": "before"})
    new.wait(lambda: all(each["model"] != "before" for each in new.status()["deployments"]), "the unload")
    assert answer(new, "before") == right_answer(before)
    assert [stage["node"] for stage in wait_for_model(new, "before", 1)["stages"]] == [coordinator]
    assert ("needs a newer Ringlet" in new.log) == (coordinator == "old")
