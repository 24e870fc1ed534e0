"""Equal bytes are one revision, and other bytes another."""

import os
import shutil
import threading
import time
from dataclasses import replace

import pytest

from cluster.adapters.source import find_source
from cluster.models import folder as folders
from cluster.models import revisions
from cluster.models.folder import Folder
from cluster.models.repository import ModelRepository
from engines.errors import ModelError
from tests.support.adapters import random_adapter
from tests.support.ggufs import write_gguf
from tests.support.parts import assert_right
from tests.support.records import describe
from topology.settling import settle


def copy(source, target):
    """As `cp -r` does, with new times."""
    return shutil.copytree(source, target, copy_function=shutil.copy)


def touch(path):
    later = max(time.time(), path.stat().st_mtime) + 10
    os.utime(path, (later, later))


def change_an_unsampled_byte(folder):
    samples = Folder(folder).sample_hash()
    path = folder / "model.safetensors"
    data = bytearray(path.read_bytes())
    data[len(data) // 256 * 200 + 101] ^= 1
    path.write_bytes(data)
    touch(path)
    assert Folder(folder).sample_hash() == samples


def start(cache, folder, known=None):
    """What a node does as it starts: it describes the folder, and stores a part."""
    repository = ModelRepository(cache)
    model = describe(repository, f"{folder}:q4", known={known.name: known} if known else {})
    repository.weights(settle([], model)).fetch("layer-1")
    for thread in threading.enumerate():
        if thread.name == "hash":
            thread.join()
    return model


@pytest.fixture(params=["small", "large"])
def folder(request, tiny, tmp_path, monkeypatch):
    """A folder with gaps between its samples."""
    monkeypatch.setattr(folders, "SAMPLE_BYTES", 16)
    if request.param == "large":
        monkeypatch.setattr(revisions, "SMALL_BYTES", 0)
    return copy(tiny, tmp_path / "a/tiny")


def test_copies_and_a_touched_folder_are_one_revision(folder, tmp_path):
    first = start(tmp_path / "cache-a", folder)
    other = copy(folder, tmp_path / "b/tiny")
    touch(other / "model.safetensors")
    assert start(tmp_path / "cache-b", other).revision == first.revision
    touch(folder / "model.safetensors")
    assert start(tmp_path / "cache-a", folder, first).revision == first.revision


def test_a_change_between_the_samples_is_a_new_revision_that_no_old_copy_holds(folder, tmp_path):
    stale = copy(folder, tmp_path / "b/tiny")
    first = start(tmp_path / "cache-a", folder)
    change_an_unsampled_byte(folder)
    second = start(tmp_path / "cache-a", folder, first)
    assert second.revision != first.revision
    assert start(tmp_path / "cache-a", folder, second).revision == second.revision
    assert not ModelRepository(tmp_path / "cache-b").files(replace(second, folder=str(stale))).is_local
    fresh = copy(folder, tmp_path / "c/tiny")
    assert start(tmp_path / "cache-c", fresh, second).revision == second.revision


def test_a_change_before_the_full_hash_was_taken_is_noticed(folder, tmp_path):
    first = describe(ModelRepository(tmp_path), str(folder))
    change_an_unsampled_byte(folder)
    assert start(tmp_path, folder, first).revision != first.revision


def as_the_release_stored_it(cache, folder):
    model = start(cache, folder)
    files = Folder(folder)
    old = replace(model, revision=f"{files.sample_hash()}-{files.weights_stamp()}")
    store = (cache / "weights-1/tiny" / model.revision).rename(cache / "weights-1/tiny" / old.revision)
    (store / "folder.json").unlink()
    shutil.rmtree(store / "kept")
    return old


@pytest.mark.parametrize("node", ["that named it", "with a copy"])
def test_a_revision_of_the_release_stays_and_no_part_is_made_again(folder, tmp_path, node):
    old = as_the_release_stored_it(tmp_path, folder)
    if node == "with a copy":
        os.utime(folder / "model.safetensors", (1e9, 1e9))
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("layer-*")}
    assert start(tmp_path, folder, old).revision == old.revision
    touch(folder / "model.safetensors")
    assert start(tmp_path, folder, old).revision == old.revision
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("layer-*")} == before


def test_a_folder_that_was_saved_over_since_the_release_ran_is_a_new_revision(folder, tmp_path):
    old = as_the_release_stored_it(tmp_path, folder)
    change_an_unsampled_byte(folder)
    assert start(tmp_path, folder, old).revision != old.revision


def test_a_folder_of_100_gb_is_only_sampled_and_a_restart_reads_none_of_it(tmp_path, monkeypatch):
    folder = tmp_path / "huge"
    folder.mkdir()
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(100 << 30)
    lengths = []
    monkeypatch.setattr(folders, "read_range", lambda path, offset, length: lengths.append(length) or b"")
    revision = ModelRepository(tmp_path).folder_revisions.revision("huge", Folder(folder))
    assert 0 < sum(lengths) <= 32 << 20
    lengths.clear()
    assert ModelRepository(tmp_path).folder_revisions.revision("huge", Folder(folder), revision) == revision
    assert not lengths


def test_a_copy_elsewhere_stands_in_for_a_folder_that_is_gone(tiny, tmp_path):
    repository = ModelRepository(tmp_path)
    first = copy(tiny, tmp_path / "a/tiny")
    describe(repository, str(first))
    second = copy(first, tmp_path / "b/tiny")
    shutil.rmtree(first)
    model = settle([], describe(repository, f"{second}:q4"))
    assert_right(repository.weights(model).read("layer-1"), tiny)


@pytest.mark.parametrize("form", ["folder", "gguf"])
def test_a_model_whose_files_are_gone_opens_from_the_store(tiny, tmp_path, form):
    folder = copy(tiny, tmp_path / "tiny")
    path = write_gguf(tiny, folder / "tiny.gguf") if form == "gguf" else folder
    known = start(tmp_path, path)
    shutil.rmtree(folder)
    assert start(tmp_path, path, known) == known
    with pytest.raises(ModelError, match="is not on this node"):
        ModelRepository(tmp_path).weights(settle([], known)).fetch("layer-2")
    with pytest.raises(ModelError, match="no such folder"):
        start(tmp_path, tmp_path / "other", known)


def test_an_adapters_copies_are_one_revision_and_a_changed_byte_another(tiny, tmp_path):
    first = random_adapter(tiny, tmp_path / "first")
    second = copy(first, tmp_path / "second")
    path = second / "adapter_model.safetensors"
    touch(path)
    assert find_source(str(first)).revision == find_source(str(second)).revision
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert find_source(str(first)).revision != find_source(str(second)).revision
