import contextlib
import random

import pytest
from google.protobuf.message import DecodeError

from cluster.peers import ringlet_pb2 as pb
from cluster.peers.frame_codec import decode_frame, encode_frame
from cluster.protocol.errors import Interrupted
from cluster.protocol.frame import Frame, FrameSpan
from cluster.ring.page_tables import PageTables
from engines.batch import LoraWeight
from engines.buffers import ITEM_BYTES, HiddenStates
from engines.precision import Precision
from tests.support.shards import Model, core_backend


@pytest.mark.parametrize("dtype", ITEM_BYTES)
def test_a_frame_crosses_without_loss(dtype):
    span = FrameSpan(5, 30, 3, 1, (9, 4, 70_000), 1, 20, 40, (LoraWeight("a 1", 0.25),))
    hidden = HiddenStates(dtype, 10, random.Random(0).randbytes(30 * ITEM_BYTES[dtype]))
    sent = Frame("plan", 7, (span,), hidden, 0.5, "an error", "an earlier plan", b"kept pages")
    frame = decode_frame(pb.Frame.FromString(encode_frame(sent).SerializeToString()))
    assert [getattr(frame, name) for name in Frame.__slots__] == [
        getattr(sent, name) for name in Frame.__slots__
    ]


@pytest.mark.parametrize(
    "fields",
    [
        {"spans": [pb.Span(pages=b"abc")]},
        {"hidden": b"1234", "dtype": "i64", "width": 1},
        {"hidden": b"1234", "dtype": "f32", "width": 0},
        {"hidden": b"123456", "dtype": "f32", "width": 1},
    ],
)
def test_malformed_bytes_are_refused(fields):
    with pytest.raises(Interrupted, match="malformed"):
        decode_frame(pb.Frame(**fields))


def test_fuzzed_frames_are_refused_or_run_but_never_crash_the_kernels(tiny):
    shard = Model(tiny, Precision.Q8).ring(core_backend(), cuts=[2], pages=4)[1]
    spans = FrameSpan(0, 14, 3, 0, (3, 1), 3), FrameSpan(1, 0, 1, 0, (2,), 0)
    sent = Frame("", 0, spans, HiddenStates("f32", 64, bytes(4 * 64 * 4)))
    good, rng, ran = encode_frame(sent).SerializeToString(), random.Random(0), 0
    tables = PageTables(context=1024)
    for _ in range(4000):
        data = bytearray(good)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(48)] = rng.choice([0, 1, 2, 4, 16, 127, 255, rng.randrange(256)])
        with contextlib.suppress(DecodeError, Interrupted, ValueError):
            frame = decode_frame(pb.Frame.FromString(bytes(data)))
            if frame.hidden is not None:
                batch = tables.update(frame.spans)
                assert shard.forward(frame.hidden, batch).rows == len(batch.logit_row_indices())
                ran += 1
    assert 20 < ran < 2000
