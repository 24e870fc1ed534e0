"""The store behind models and adapters."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cluster.models.store import PartCache, PartOrigin
from engines.errors import ModelError

TENSORS = {"a": torch.arange(5.0)}


@pytest.fixture
def cache(tmp_path):
    return PartCache(tmp_path, "weights", threads=1)


def test_the_first_sound_copy_is_taken_and_nothing_is_converted(cache):
    cache.store("peer").write("head", TENSORS)
    sound = cache.store("peer").path("head").read_bytes()

    def lost():
        yield sound[:10]
        raise ModelError("the peer is gone")

    copies = iter([lost(), [sound[:-1] + b"?"], [sound[:7], sound[7:]], "never asked"])
    origin = PartOrigin(lambda part: copies, lambda part: pytest.fail("it was converted"))
    store = cache.store("own")
    torch.testing.assert_close(dict(store.read_fetched("head", origin)), TENSORS)
    assert list(copies) == ["never asked"]
    assert list(store.folder.iterdir()) == [store.path("head")]


def test_threads_that_want_one_part_convert_it_once(cache):
    converted = []
    all_started = threading.Barrier(4)

    def convert(part):
        converted.append(part)
        cache.store("model").write(part, TENSORS)

    def fetch(_):
        store = cache.store("model")
        all_started.wait()
        store.fetch("head", PartOrigin(lambda part: (), convert))
        return store

    with ThreadPoolExecutor(4) as threads:
        stores = set(threads.map(fetch, range(4)))
    assert len(stores) == 1
    assert converted == ["head"]


def test_each_name_is_one_folder_of_its_own(cache, tmp_path):
    names = ["org/repo", "org+repo", "org%2Brepo", "..", ".", "", "%", "/", "a b", "反转"]
    folders = {cache.folder(name).resolve() for name in names}
    assert len(folders) == len(names)
    assert {folder.parent for folder in folders} == {tmp_path.resolve() / "weights-1"}
