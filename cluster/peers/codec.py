"""Converts between protobuf messages and our own frozen values."""

import dataclasses
import functools
import typing
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from cluster.peers import ringlet_pb2 as pb
from cluster.protocol.errors import (
    Busy,
    ContextExceeded,
    Interrupted,
    InvalidRequest,
    RequestError,
    Unavailable,
)
from cluster.protocol.job import Biases
from cluster.protocol.legacy import backend_of
from topology.protocol_1 import with_kv_marked, with_kv_unmarked
from topology.state import Cost, Device, Model, NodeState

T = TypeVar("T")
M = TypeVar("M", bound=Message)

# Any other status means that the peer, or its plan, is gone.
STATUSES: dict[type[RequestError], grpc.StatusCode] = {
    Busy: grpc.StatusCode.RESOURCE_EXHAUSTED,
    ContextExceeded: grpc.StatusCode.OUT_OF_RANGE,
    InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    Interrupted: grpc.StatusCode.ABORTED,
    Unavailable: grpc.StatusCode.FAILED_PRECONDITION,
    RequestError: grpc.StatusCode.DATA_LOSS,
}


def encode(value: Any, kind: type[M]) -> M:
    """Turns a dataclass into the message with the same fields."""
    return kind(**_plain(value))


def encode_biases(biases: Biases) -> Iterator[pb.Bias]:
    for token, amount in zip(biases.tokens.tolist(), biases.amounts.tolist(), strict=True):
        yield pb.Bias(token=token, amount=amount)


def _plain(value: Any) -> Any:
    if isinstance(value, Biases):
        return encode_biases(value)
    if isinstance(value, tuple) and value and dataclasses.is_dataclass(value[0]):
        return [_plain(item) for item in value]
    if isinstance(value, Model):
        value = with_kv_marked(value)
    if dataclasses.is_dataclass(value):
        fields = {name: _plain(field) for name, field in vars(value).items()}
        if isinstance(value, Device | Cost):
            fields["on_core"] = value.backend == "core"
        return fields
    return value


def decode(message: Message, kind: type[T]) -> T:
    value: T = _reader(typing.cast(Any, kind))(message)
    return value


def decode_state(message: pb.NodeState) -> NodeState:
    """Decodes a peer's state, and refuses one that lacks what every reader relies on."""
    state = decode(message, NodeState)
    if not state.id or not state.incarnation:
        raise Interrupted("a heartbeat does not say whose it is")
    if not all(deployment.plan.stages for deployment in state.deployments):
        raise Interrupted("a heartbeat has a plan with no stages")
    return state


@functools.cache
def _reader(kind: Any) -> Callable[[Any], Any]:
    if kind is Biases:
        return lambda biases: Biases.of({bias.token: bias.amount for bias in biases})
    if typing.get_origin(kind) is tuple:
        item = typing.get_args(kind)[0]  # its reader is found late, since a class may hold its own kind
        if item in (int, float, str):
            return tuple
        return lambda values: tuple(map(_reader(item), values)) if values else ()
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = {name: _reader(hint) for name, hint in typing.get_type_hints(kind).items()}

        def read_record(message: Any) -> Any:
            values = {name: read(getattr(message, name)) for name, read in fields.items()}
            if kind in (Device, Cost) and not message.backend:
                values["backend"] = backend_of(message.on_core)
            return with_kv_unmarked(Model(**values)) if kind is Model else kind(**values)

        return read_record
    return lambda value: value
