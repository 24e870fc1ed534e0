import errno
import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants
from safetensors.torch import load_file

from cluster.models.repository import ModelRepository
from engines.errors import ModelError
from tests.support.ggufs import write_gguf
from tests.support.hub import REPO, REVISION
from tests.support.models import tiny_llama
from tests.support.parts import assert_right, weights
from tests.support.records import describe
from topology.settling import settle


@pytest.mark.parametrize("lists_sizes", [True, False])
def test_a_part_is_downloaded_alone_and_once(hub, tiny, tmp_path, lists_sizes):
    hub.lists_sizes = lists_sizes
    assert_right(weights(tmp_path, REPO).read("layer-1"), tiny)
    first = hub.weight_bytes()
    assert first < (tiny / "model.safetensors").stat().st_size / 4
    again = weights(tmp_path, REPO)
    hub.sent.clear()
    assert_right(again.read("layer-1"), tiny)
    assert not hub.sent and again.stock() == (1,)


def test_a_download_goes_on_from_where_it_was_cut(hub, tiny, tmp_path):
    faults = iter([503, "cut", 429, "cut", "cut", "cut"])
    source = weights(tmp_path, REPO)
    hub.fault = lambda name, start: next(faults, None) if start > 8 else None
    assert_right(source.read("layer-1"), tiny)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("whole", "serve ranges"), ("long", "more of"), (500, "HTTP 500"), (401, "gated.*HF_TOKEN")],
)
def test_a_wrong_answer_from_the_hub_is_never_stored(hub, tmp_path, fault, message):
    source = weights(tmp_path, REPO)
    hub.fault = lambda name, start: fault
    with pytest.raises(ModelError, match=message):
        source.read("head")
    assert source.stock() == ()


def test_offline_the_hub_clients_cache_is_enough(hub, tiny, tmp_path, monkeypatch):
    repo = tmp_path / "hub-cache/models--test--tiny"
    shutil.copytree(tiny, repo / "snapshots" / REVISION)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(REVISION)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_right(weights(tmp_path, REPO).read("layer-1"), tiny)
    assert hub.requests == 0
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE"):
        weights(tmp_path, "test/other")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("test/missing", "no model test/missing"),
        ("test/tiny:q5", "'q5' is not a precision"),
        ("./nowhere", "no such folder"),
        ("~nobody-of-that-name/x", "no such folder"),
        ("not a name", "neither a folder nor"),
        (__file__, "not a .gguf"),
    ],
)
def test_a_wrong_name_says_what_is_wrong(hub, tmp_path, name, message):
    with pytest.raises(ModelError, match=message):
        describe(ModelRepository(tmp_path), name)


def test_a_context_beyond_the_models_is_refused(tiny, tmp_path):
    with pytest.raises(ModelError, match="513 is over the model's limit of 512"):
        describe(ModelRepository(tmp_path), str(tiny), 513)


def test_a_stored_part_is_an_aligned_safetensors_file(tiny, tmp_path):
    part = weights(tmp_path, tiny).read("layer-1")
    assert all(tensor.data_ptr() % 64 == 0 for tensor in part.values() if tensor.dim() > 1)
    assert_right(load_file(next(tmp_path.rglob("layer-1.safetensors"))), tiny)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:],
        lambda data: data.replace(b"mlp_norm", b"mlp_worm"),
    ],
)
def test_a_damaged_part_is_made_again(tiny, tmp_path, caplog, damage):
    weights(tmp_path, tiny).fetch("layer-1")
    path = next(tmp_path.rglob("layer-1.safetensors"))
    path.write_bytes(damage(path.read_bytes()))
    assert_right(weights(tmp_path, tiny).read("layer-1"), tiny)
    assert "was damaged" in caplog.text


def test_a_folder_that_is_trained_further_is_converted_again(tmp_path):
    folder = tiny_llama(tmp_path / "model")
    weights(tmp_path, folder).fetch("layer-1")
    tiny_llama(folder, seed=1)
    assert_right(weights(tmp_path, folder).read("layer-1"), folder)


def test_the_hub_is_not_needed_again_once_a_model_is_stored(hub, tiny, tmp_path):
    known = describe(ModelRepository(tmp_path), f"{REPO}:q4")
    weights(tmp_path, REPO).fetch("layer-1")
    hub.shutdown()
    hub.server_close()
    repository = ModelRepository(tmp_path)
    assert describe(repository, f"{REPO}:q4", known={REPO: known}) == known
    assert_right(repository.weights(settle([], known)).read("layer-1"), tiny)


def test_a_damaged_copy_of_a_small_file_is_fetched_again(hub, tmp_path):
    known = describe(ModelRepository(tmp_path), REPO)
    kept = list(tmp_path.rglob("kept/*"))
    for path in kept:
        path.write_bytes(path.read_bytes().replace(b"4", b"5")[:-1] + b"?")
    assert kept and describe(ModelRepository(tmp_path), REPO) == known


def test_a_full_disk_is_named_and_leaves_nothing_behind(tiny, tmp_path, monkeypatch):
    def full(self, target):
        raise OSError(errno.ENOSPC, "No space left on device")

    source = weights(tmp_path, tiny)
    before = {path for path in tmp_path.rglob("*") if path.is_file()}
    monkeypatch.setattr(Path, "replace", full)
    with pytest.raises(ModelError, match="No space left on device"):
        source.read("head")
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (
            "Tiny-7B-AWQ",
            {"quantization_config": {"quant_method": "awq"}},
            "with awq.*probably Tiny-7B, with :q4",
        ),
        (
            "x",
            {"quantization_config": {"quant_method": "gptq"}, "_name_or_path": "org/Base"},
            "probably org/Base,",
        ),
        ("tiny-bnb-4bit", {"quantization_config": {"quant_method": "bitsandbytes"}}, "probably tiny,"),
        ("x", {"model_type": "novel", "auto_map": {"AutoConfig": "run.Config"}}, "novel"),
    ],
)
def test_what_cannot_be_run_is_refused_with_a_way_forward(tiny, tmp_path, name, change, message):
    folder = shutil.copytree(tiny, tmp_path / name)
    (folder / "config.json").write_text(json.dumps(json.loads((tiny / "config.json").read_text()) | change))
    (folder / "run.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ModelError, match=message):
        describe(ModelRepository(tmp_path), str(folder))
    assert not (tmp_path / "ran").exists()


def test_a_gguf_on_the_hub_is_chosen_by_its_type(hub, tiny, tmp_path, caplog):
    hub.folder = tmp_path / "repo"
    hub.folder.mkdir()
    for kind in ("Q4_0", "Q8_0", "F16", "BF16"):
        write_gguf(tiny, hub.folder / f"tiny-{kind}.gguf", kind)
    repository = ModelRepository(tmp_path)
    for tag, name, precision in [
        ("q4_0", "Q4_0", "gguf"),
        ("F16", "F16", "gguf"),
        ("BF16", "BF16", "bf16"),
        ("Q8_0:q4", "Q8_0", "q4"),
    ]:
        model = settle([], describe(repository, f"{REPO}:{tag}"))
        assert ([file.name for file in model.files], model.precision) == ([f"tiny-{name}.gguf"], precision)
        assert repository.weights(model).read("layer-0")
    for tag in ("", ":Q2_K"):
        with pytest.raises(ModelError, match=":BF16, :F16, :Q4_0, :Q8_0"):
            describe(repository, REPO + tag)


def test_a_folder_that_changes_while_it_is_served_is_never_mixed_in(tmp_path):
    folder = tiny_llama(tmp_path / "model")
    repository = ModelRepository(tmp_path)
    source = repository.weights(settle([], describe(repository, f"{folder}:q4")))
    source.fetch("layer-0")
    tiny_llama(folder, seed=1)
    with pytest.raises(ModelError, match="has changed since it was loaded"):
        source.fetch("layer-1")
    repository.remove("model", keep=[describe(repository, str(folder)).revision])
    assert source.stock() == ()
