"""The hand-written codec and service of lasting KV, against protobuf's own and the generated stub."""

import contextlib
import random
from types import SimpleNamespace

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from cluster.kv_store import KvStore
from cluster.peers import ringlet_pb2 as pb
from cluster.peers.kv_codec import KeyRecords, decode_records, encode_records
from cluster.peers.kv_exchange import KvExchange, Wanted
from cluster.peers.ringlet_pb2_grpc import KvStub
from tests.support.peers import transport

ITEMS = st.builds(KeyRecords, st.binary(), st.dictionaries(st.integers(0, 300), st.binary(max_size=300)))
KEYS = [bytes([number]) * 20 for number in range(25)]
MESSAGE = pb.KvRecords(model="m", key=KEYS[0], records={3: bytes(200)}).SerializeToString()


def records_of(key):
    return {layer: random.Random(key[0] + layer).randbytes(50_000) for layer in (0, 1)}


@given(st.text(), st.lists(ITEMS, min_size=1, max_size=3))
def test_the_codec_agrees_with_protobuf(model, items):
    first, *others = (item._asdict() for item in items)
    message = pb.KvRecords(model=model, more=others, **first)
    assert pb.KvRecords.FromString(encode_records(model, items)) == message
    assert decode_records(message.SerializeToString()) == (model, items)


def test_a_newer_nodes_fields_are_passed_over():
    unknown = bytes.fromhex("28ff01 310000000000000000 3d00000000 4202abcd")
    assert decode_records(unknown + MESSAGE) == ("m", [(KEYS[0], {3: bytes(200)})])


def test_a_message_that_is_cut_within_a_field_is_refused():
    for length in set(range(len(MESSAGE))) - {0, 3, 25}:
        with pytest.raises(DecodeError):
            pb.KvRecords.FromString(MESSAGE[:length])
        with pytest.raises(ValueError, match=r"cut short|doesn't end"):
            decode_records(MESSAGE[:length])


@pytest.mark.parametrize("layer", [1024, 2**32 - 1])
def test_a_layer_that_no_model_has_is_refused(layer):
    with pytest.raises(ValueError, match="below 1024"):
        decode_records(pb.KvRecords(key=KEYS[0], records={layer: b"x"}).SerializeToString())


@contextlib.asynccontextmanager
async def holder(folder):
    """Yields the store and the address of a node that has every key."""
    store = KvStore(folder, None)
    for key in KEYS:
        store.write("m", key, records_of(key))
    server = transport().server()
    KvExchange(store, SimpleNamespace(id="holder"), transport()).add_to(server)
    port = transport().listen(server, "127.0.0.1:0")
    await server.start()
    try:
        yield store, f"127.0.0.1:{port}"
    finally:
        await server.stop(None)


@pytest.mark.parametrize(("takes_more", "counts"), [(True, [11, 11, 3]), (False, [1] * 25)])
async def test_fetched_keys_share_a_message_only_if_the_caller_reads_them(tmp_path, takes_more, counts):
    asked = pb.KvList(model="m", items=[{"key": key, "layers": b"\3"} for key in KEYS], takes_more=takes_more)
    async with holder(tmp_path) as (_, address), transport().channel(address) as channel:
        messages = [message async for message in KvStub(channel).Fetch(asked)]
    assert [1 + len(message.more) for message in messages] == counts
    fetched = [(each.key, dict(each.records)) for message in messages for each in (message, *message.more)]
    assert fetched == [(key, records_of(key)) for key in KEYS]


async def test_records_are_gathered_from_a_peer_and_put_on_it(tmp_path):
    own = KvStore(tmp_path / "own", None)
    sevens = [KeyRecords(key, {7: b"seven"}) for key in KEYS[:2]]
    async with holder(tmp_path / "holder") as (theirs, address):
        exchange = KvExchange(own, SimpleNamespace(id="own", address_of=lambda _: address), transport())
        await exchange.gather("own", "m", [Wanted(key, 0b11, "holder") for key in KEYS])
        assert await exchange.put("holder", "m", sevens)
    assert not await exchange.put("holder", "m", sevens)
    assert [own.read("m", key, 0b11) for key in KEYS] == [records_of(key) for key in KEYS]
    assert [theirs.read("m", key, 1 << 7) for key in KEYS[:2]] == [{7: b"seven"}] * 2
