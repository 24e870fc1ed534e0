"""Between protobuf messages and our own frozen values."""

import dataclasses
import functools
import typing
from collections.abc import Callable
from typing import Any, TypeVar

import grpc
import numpy as np
import torch
from google.protobuf.message import Message

from cluster.errors import Busy, ContextExceeded, Interrupted, InvalidRequest, RequestError, Unavailable
from cluster.peers import ringlet_pb2 as pb
from cluster.pipeline.frame import Frame
from engines.batch import Batch, Share, Span
from topology.state import PlanId

T = TypeVar("T")
M = TypeVar("M", bound=Message)

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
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
    """A dataclass, as the message with the same fields."""
    return kind(**_plain(value))


def _plain(value: Any) -> Any:
    if isinstance(value, tuple) and value and dataclasses.is_dataclass(value[0]):
        return [_plain(item) for item in value]
    if dataclasses.is_dataclass(value):
        return {name: _plain(field) for name, field in vars(value).items()}
    return value


def decode(message: Message, kind: type[T]) -> T:
    value: T = _reader(typing.cast(Any, kind))(message)
    return value


@functools.cache
def _reader(kind: Any) -> Callable[[Any], Any]:
    if typing.get_origin(kind) is tuple:
        item = typing.get_args(kind)[0]  # its reader is found late, since a class may hold its own kind
        return lambda values: tuple(map(_reader(item), values)) if values else ()
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = {name: _reader(hint) for name, hint in typing.get_type_hints(kind).items()}
        return lambda message: kind(**{name: read(getattr(message, name)) for name, read in fields.items()})
    return lambda value: value


def encode_frame(frame: Frame) -> pb.Frame:
    spans = [
        pb.Span(
            slot=s.slot,
            position=s.position,
            count=s.count,
            pages=s.pages.tobytes(),
            wanted=s.wanted,
            prompt=s.prompt,
            length=s.length,
            mix=[encode(share, pb.Share) for share in s.mix],
        )
        for s in frame.batch.spans
    ]
    message = pb.Frame(
        plan=frame.plan, number=frame.number, spans=spans, seconds=frame.seconds, error=frame.error
    )
    if frame.hidden is not None and len(frame.hidden):
        message.dtype = next(name for name, dtype in DTYPES.items() if dtype is frame.hidden.dtype)
        message.width = frame.hidden.shape[1]
        message.hidden = frame.hidden.contiguous().view(torch.uint8).numpy().tobytes()
    return message


def decode_frame(message: pb.Frame) -> Frame:
    """Checks that the bytes make a frame. The stage checks that the frame makes sense."""
    if any(len(span.pages) % 4 for span in message.spans):
        raise Interrupted("a frame's page list is malformed")
    spans = tuple(
        Span(
            s.slot,
            s.position,
            s.count,
            np.frombuffer(s.pages, np.int32),
            s.wanted,
            s.prompt,
            s.length,
            tuple(decode(share, Share) for share in s.mix),
        )
        for s in message.spans
    )
    hidden = None
    if data := bytearray(message.hidden):
        dtype = DTYPES.get(message.dtype)
        if dtype is None or not message.width or len(data) % (message.width * dtype.itemsize):
            raise Interrupted("a frame's hidden states are malformed")
        hidden = torch.frombuffer(data, dtype=dtype).view(-1, message.width)
    return Frame(PlanId(message.plan), message.number, Batch(spans), hidden, message.seconds, message.error)
