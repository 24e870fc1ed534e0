"""`--kv q8` on real daemons."""

import json

import pytest

from tests.ring.test_release import PROMPT, post, wait_for_model, write_identity
from tests.support.cluster import Cluster, ringlet
from tests.support.families import family_model
from tests.support.models import tiny_llama


def answer(node, model):
    """The text with its logprobs, which show any change in the logits, and the tokens from the prefix cache."""
    reply = node.complete(PROMPT * 2, 20, model=model, logprobs=1)
    choice = reply.choices[0]
    return (choice.text, choice.logprobs.token_logprobs), reply.usage.prompt_tokens_details.cached_tokens


def test_it_is_set_changed_kept_and_the_same_on_any_ring(cluster, tiny, tmp_path):
    a = cluster.start("a", "--model", f"{tiny}:q4", environment={"RINGLET_KV": "q8"})
    b = cluster.start("b", join="a")
    name = tiny.name
    assert wait_for_model(b, name, 2)["kv"] == "q8"
    in_q8, _ = answer(a, name)
    assert answer(b, name) == (in_q8, 64)
    assert "KV in q8" in ringlet("status", "--url", b.url).stdout
    assert post(b, "/cluster/load", {"model": str(tiny), "context": 200})["kv"] == "q8"

    def planned(kv):
        body = {"model": name, "context": 200, "kv": kv, "dry_run": True}
        return post(b, "/cluster/load", body)["options"][-1]["memory"]

    assert planned("q8") < planned("f16")
    assert post(b, "/cluster/load", {"model": f"{name}:q4", "kv": "f16"})["kv"] == "f16"
    in_f16, cached = answer(a, name)
    assert in_f16 != in_q8 and cached == 0
    loaded = ringlet("load", name, "--kv", "q8", "--url", b.url)
    assert loaded.returncode == 0, loaded.stderr
    assert answer(a, name) == (in_q8, 64)  # from the store
    b.process.kill()
    assert answer(a, name)[0] == in_q8

    assert a.call("/cluster/load", {"model": name, "kv": "q4"})[0] == 400
    other = family_model(tmp_path / "other", "llama", hidden_act="relu")
    status, reply = a.call("/cluster/load", {"model": str(other), "kv": "q8"})
    assert status == 400 and "--kv q8 needs the native engine, and other runs on transformers" in json.dumps(
        reply
    )


class MixedCluster(Cluster):
    def _check_log(self, name, node):
        """The release logs a traceback for each time that it meets the unknown precision."""
        node.stop()
        assert node.log.count("Traceback") == node.log.count("ValueError: 'q4+kv8' is not a valid Precision")


@pytest.fixture
def mixed(tmp_path):
    with MixedCluster(tmp_path) as nodes:
        yield nodes


def test_a_coordinator_of_the_release_passes_it_on_and_holds_no_layers(mixed, release, tmp_path):
    folder = tiny_llama(tmp_path / "model")
    write_identity(tmp_path / "old", "1" * 16)
    write_identity(tmp_path / "new", "2" * 16)
    old = mixed.start("old", prefix=release.prefix)
    new = mixed.start("new", "--model", f"{folder}:q4", "--kv", "q8", join="old")
    old.wait(lambda: old.call("/cluster/models")[1]["models"], "the record")
    post(old, "/cluster/unload", {"model": "model"})  # the record that wins is now one that it wrote
    new.wait(lambda: new.call("/cluster/models")[1]["models"][0]["state"] == "unloaded", "the unload")
    through_old, _ = answer(old, "model")
    deployment = wait_for_model(new, "model", 1)
    assert (deployment["kv"], deployment["precision"], deployment["stages"][0]["node"]) == ("q8", "q4", "new")
    assert answer(new, "model")[0] == through_old

    new.stop()
    old.stop()
    upgraded = mixed.start("old")
    assert wait_for_model(upgraded, "model", 1)["kv"] == "q8"
    assert answer(upgraded, "model")[0] == through_old
