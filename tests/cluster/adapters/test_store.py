"""Adapters on disk, and in the catalog."""

import asyncio
import json
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import GPT2Config

from cluster.adapters import mirror
from cluster.adapters.store import AdapterStore
from cluster.config.settings import Settings
from cluster.control.adapter_flags import AdapterFlags
from cluster.control.catalog import Catalog
from cluster.control.catalog_store import CatalogStore
from cluster.models.repository import ModelRepository
from cluster.peers.roster import Roster
from cluster.protocol.errors import SetupError
from cluster.tasks import stop_all
from engines.errors import ModelError
from tests.support.adapters import random_adapter
from tests.support.models import VOCAB, random_model, save
from tests.support.records import describe

SAMPLE = Path(__file__).parents[1] / "samples/adapters-1"


class PeerStores(list):
    """Other adapter stores, as peers."""

    def copies(self, parts, part):
        paths = [adapter_store.store(parts.revision).path(part) for adapter_store in self]
        return ([path.read_bytes()] for path in paths if path.exists())


def store_at(cache, *peers):
    return AdapterStore(cache, ModelRepository(cache), PeerStores(peers))


@pytest.fixture(scope="module")
def base(tiny, tmp_path_factory):
    return describe(ModelRepository(tmp_path_factory.mktemp("cache")), str(tiny))


@pytest.fixture(scope="module")
def original(tiny, tmp_path_factory):
    return random_adapter(tiny, tmp_path_factory.mktemp("adapter"))


def damage(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def test_a_damaged_layer_comes_again_from_a_sound_peer_or_an_unchanged_folder(tiny, base, original, tmp_path):
    folder = shutil.copytree(original, tmp_path / "it")
    first = store_at(tmp_path / "a")
    second = store_at(tmp_path / "b")
    adapter = first.describe("it", str(folder), base)
    expected = {name: tensor.clone() for name, tensor in second.read(adapter, 2).items()}
    random_adapter(tiny, folder, seed=1)
    damage(first.store(adapter.revision).path("layer-2"))
    torch.testing.assert_close(store_at(tmp_path / "c", first, second).read(adapter, 2), expected)
    with pytest.raises(ModelError, match="has changed since it was loaded, and no peer has it"):
        first.read(adapter, 2)
    shutil.copytree(original, folder, dirs_exist_ok=True)
    torch.testing.assert_close(first.read(adapter, 2), expected)


def test_a_base_on_the_transformers_engine_is_refused(original, tmp_path):
    folder = save(
        random_model(GPT2Config(vocab_size=VOCAB, n_embd=32, n_layer=1, n_head=2)), tmp_path / "gpt"
    )
    with pytest.raises(ModelError, match="gpt runs on the transformers engine, and only the native one"):
        store_at(tmp_path).describe("it", str(original), describe(ModelRepository(tmp_path), str(folder)))


def test_flags_override_what_was_stored_and_an_experts_file_is_the_whole_list(base, original, tmp_path):
    adapter_store = store_at(tmp_path)
    catalog = Catalog(lambda: None)
    catalog.model_list.publish(base)
    old = adapter_store.describe("old", str(original), base)
    for adapter in (replace(old, routed=True), replace(old, name="by hand")):
        catalog.adapter_list.publish(adapter)
    catalog.adapter_list.withdraw(replace(old, name="new", version=7))
    file = tmp_path / "experts.json"
    file.write_text(json.dumps({"new": {"adapter": str(original)}}))
    flags = AdapterFlags(Settings(experts=file), adapter_store, CatalogStore(tmp_path, 0))
    flags.describe([base])
    flags.publish(catalog)
    assert {adapter.name: adapter.routed for adapter in catalog.adapters()} == {"by hand": False, "new": True}
    with pytest.raises(SetupError, match="name the adapter new 2 times"):
        AdapterFlags(
            Settings(experts=file, adapters=(("new", str(original)),)),
            adapter_store,
            CatalogStore(tmp_path, 0),
        )


def test_a_home_of_format_1_still_opens(tmp_path):
    """Never regenerate the sample: add one for a new format."""
    home = shutil.copytree(SAMPLE, tmp_path / "home")
    adapter_store = store_at(home / "cache")
    catalog = Catalog(lambda: None)
    CatalogStore(home, 0).restore(catalog, "sample")
    (adapter,) = catalog.adapter_list.records()
    assert (adapter.name, adapter.layers, adapter.patterns) == ("code", (1,), ("^def ",))
    part = adapter_store.read(adapter, 1)
    assert part["self_attn.v_proj.scale"].tolist() == [4.0]
    assert torch.equal(part["self_attn.v_proj.a"], torch.arange(128.0).view(2, 64))
    assert torch.equal(part["self_attn.v_proj.b"], -torch.arange(64.0).view(32, 2))
    other = Catalog(lambda: None)
    CatalogStore(home, 0).restore(other, "another key")
    assert other.adapter_list.records() == (replace(adapter, version=0, carried=adapter.version),)


async def test_a_load_whose_caller_hangs_up_leaves_no_files(base, original, tmp_path, monkeypatch):
    monkeypatch.setattr(mirror, "GRACE_SECONDS", 0.01)
    monkeypatch.setattr(mirror, "LOOK_SECONDS", 0.01)
    adapter_store = store_at(tmp_path)
    roster = Roster("id", "a")
    gone = threading.Event()
    loop = asyncio.get_running_loop()
    stored = asyncio.Future()
    real_describe = adapter_store.describe

    def slowly(*arguments):
        adapter = real_describe(*arguments)
        loop.call_soon_threadsafe(stored.set_result, adapter)
        gone.wait()
        return adapter

    adapter_store.describe = slowly
    adapter_mirror = mirror.AdapterMirror(roster, adapter_store, adapters_in_use=list)
    tasks = [
        asyncio.create_task(c)
        for c in (adapter_mirror.run([]), adapter_mirror.describe("it", str(original), base))
    ]
    folder = adapter_store.store((await stored).revision).folder
    assert folder.exists()
    await stop_all(tasks[1:])
    gone.set()
    async with asyncio.timeout(30):
        while folder.exists():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    await stop_all(tasks)
