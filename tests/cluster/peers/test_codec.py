import dataclasses
import subprocess
import typing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.peers import ringlet_pb2 as pb
from cluster.peers.codec import decode, encode
from cluster.protocol.job import Biases, Job, Token
from topology.state import Cost, Device, NodeState

ROOT = Path(__file__).parents[3]


def values(kind, outer=()):
    if kind is Biases:
        return st.dictionaries(values(int), values(float), max_size=3).map(Biases.of)
    if kind is bytes:
        return st.binary(max_size=3)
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
