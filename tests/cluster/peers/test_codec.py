import contextlib
import dataclasses
import random
import subprocess
import typing
from pathlib import Path

import pytest
import torch
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.peers import ringlet_pb2 as pb
from cluster.peers.codec import decode, encode
from cluster.peers.frame_codec import decode_frame, encode_frame
from cluster.protocol.errors import Interrupted
from cluster.protocol.frame import Frame
from cluster.protocol.job import Job, Token
from engines.backends.devices import open_ops
from engines.batch import Batch
from engines.precision import Precision
from tests.support.shards import Model, span
from topology.state import Cost, Device, NodeState

ROOT = Path(__file__).parents[3]


def values(kind, outer=()):
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind).items()
        fields = {name: values(hint, (*outer, kind)) for name, hint in hints}
        if "backend" in fields:
            fields["backend"] = st.sampled_from(["core", "torch", "mlx"])
        return st.builds(kind, **fields)
    if typing.get_origin(kind) is tuple:
        item = typing.get_args(kind)[0]  # a model holds its draft, which is a model
        return st.just(()) if outer.count(item) > 1 else st.lists(values(item, outer), max_size=2).map(tuple)
    return {int: st.integers(0, 2**31 - 1), float: st.floats(0, 9, width=32), bool: st.booleans()}.get(
        kind, st.text(max_size=3)
    )


@pytest.mark.parametrize("kind", [NodeState, Job, Token])
@settings(max_examples=30)
@given(data=st.data())
def test_every_field_crosses_the_wire(kind, data):
    value, message = data.draw(values(kind)), getattr(pb, kind.__name__)
    assert decode(message.FromString(encode(value, message).SerializeToString()), kind) == value


@pytest.mark.parametrize("value", [Device("cpu", 1), Cost("q4", "core", 1, 2, 3, 4)])
@pytest.mark.parametrize(("backend", "on_core"), [("core", True), ("torch", False)])
def test_protocol_1_names_a_backend_by_a_flag(value, backend, on_core):
    value = dataclasses.replace(value, backend=backend)
    message = encode(value, getattr(pb, type(value).__name__))
    assert message.on_core == on_core
    message.ClearField("backend")
    assert decode(message, type(value)) == value


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_hidden_states_cross_without_loss(dtype):
    sent = Frame(
        "plan", 7, Batch((span(30, 3, [9, 4, 70_000], wanted=1, slot=5),)), torch.randn(3, 10).to(dtype)
    )
    frame = decode_frame(pb.Frame.FromString(encode_frame(sent).SerializeToString()))
    assert frame.hidden.dtype == dtype and torch.equal(frame.hidden, sent.hidden)
    (got,) = frame.batch.spans
    assert (got.slot, got.position, got.count, got.logit_rows, got.pages.tolist()) == (
        5,
        30,
        3,
        1,
        [9, 4, 70_000],
    )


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


def test_the_committed_stubs_match_the_schema(tmp_path):
    subprocess.run(
        ["make", "-s", "-o", ".venv/.installed", "stubs", f"STUBS={tmp_path}"], cwd=ROOT, check=True
    )
    made = list(tmp_path.rglob("*.py*"))
    assert len(made) == 3
    assert all(path.read_text() == (ROOT / path.relative_to(tmp_path)).read_text() for path in made)


def test_a_field_from_a_later_version_is_passed_over():
    state = NodeState("a", "1", name="new")
    later = encode(state, pb.NodeState).SerializeToString() + b"\xfa\x3f\x03abc"  # field 1023
    assert decode(pb.NodeState.FromString(later), NodeState) == state


def test_fuzzed_frames_are_refused_or_run_but_never_crash_the_kernels(tiny):
    shard = Model(tiny, Precision.Q8).ring(open_ops("cpu", 1), cuts=[2], pages=4)[1]
    sent = Frame("", 0, Batch((span(14, 3, [3, 1]), span(0, 1, [2], wanted=0))), torch.zeros(4, 64))
    good, rng, ran = encode_frame(sent).SerializeToString(), random.Random(0), 0
    for _ in range(4000):
        data = bytearray(good)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(48)] = rng.choice([0, 1, 2, 4, 16, 127, 255, rng.randrange(256)])
        with contextlib.suppress(DecodeError, Interrupted, ValueError):
            frame = decode_frame(pb.Frame.FromString(bytes(data)))
            if frame.hidden is not None:
                assert len(shard.forward(frame.hidden, frame.batch)) == len(frame.batch.logit_row_indices())
                ran += 1
    assert 20 < ran < 2000
