"""The client of peers' files against the server, with no network between them."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from cluster.adapters.store import AdapterStore
from cluster.models.folder import Folder
from cluster.models.peer_files import PartSet
from cluster.models.repository import ModelRepository
from cluster.peers import ringlet_pb2 as pb
from cluster.peers import transfer
from cluster.peers.transfer import PeerFileClient, PeerFileServer
from cluster.protocol.errors import Unavailable
from topology.state import File, Model


@pytest.fixture
def peer(tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "CHUNK_BYTES", 100)
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "config.json").write_bytes(bytes(range(256)))
    files = (File("config.json", 256),)
    model = Model("org/model", str(folder), Folder(folder).sample_hash(), files, "", 0, 0, "", ())
    repository = ModelRepository(tmp_path)
    client = PeerFileClient()
    adapters = AdapterStore(tmp_path, repository, client)
    stores = {
        PartSet(model.revision, model.name, "q8"): repository.store(replace(model, precision="q8")),
        PartSet("abc"): adapters.store("abc"),
    }
    for number, store in enumerate(stores.values()):
        store.write("layer-1", {"a": torch.full((77,), float(number))})
    server = PeerFileServer(repository, adapters, lambda: [model])
    client.open(None, lambda: {"address": "peer"})
    monkeypatch.setattr(client, "_call", lambda address, asked: asyncio.run(server.read(asked)))
    return SimpleNamespace(model=model, stores=stores, client=client, server=server)


def test_a_models_part_and_an_adapters_come_whole_in_chunks(peer):
    for parts, store in peer.stores.items():
        (copy,) = peer.client.copies(parts, "layer-1")
        chunks = list(copy)
        assert len(chunks) > 3
        assert b"".join(chunks) == store.path("layer-1").read_bytes()


def test_a_range_of_an_original_file_comes_in_chunks(peer):
    assert peer.client.read(peer.model, "config.json", 3, 250, keep=False) == bytes(range(3, 253))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model": "other", "name": "config.json"}, "does not know other"),
        ({"name": "tokenizer.json"}, "no such bytes"),
        ({"name": "config.json", "offset": 256}, "no such bytes"),
        ({"precision": "q8", "name": "layer-2"}, "No such file"),
        ({"precision": "q8", "name": "../q8/layer-1"}, "no such bytes"),
        ({"adapter": True, "revision": "abc", "name": "../abc/layer-1"}, "no such bytes"),
        ({"adapter": True, "revision": "abc", "name": "layer-1", "offset": 10_000}, "no such bytes"),
        ({"adapter": True, "revision": "../adapters-1/abc", "name": "layer-1"}, "not a revision"),
    ],
)
async def test_nothing_else_is_served(peer, fields, message):
    usual = {"model": peer.model.name, "revision": peer.model.revision, "length": 10}
    with pytest.raises(Unavailable, match=message):
        await peer.server.read(pb.Range(**usual | fields))
