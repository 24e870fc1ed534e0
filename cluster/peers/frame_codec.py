"""Between frames and their protobuf messages."""

import numpy as np
import torch

from cluster.peers import ringlet_pb2 as pb
from cluster.peers.codec import decode, encode
from cluster.protocol.errors import Interrupted
from cluster.protocol.frame import Frame
from engines.batch import Batch, LoraWeight, Span
from topology.state import PlanId

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}


def encode_frame(frame: Frame) -> pb.Frame:
    spans = [
        pb.Span(
            slot=s.slot,
            position=s.position,
            count=s.count,
            pages=s.pages.tobytes(),
            logit_rows=s.logit_rows,
            prompt=s.prompt,
            length=s.length,
            mix=[encode(share, pb.LoraWeight) for share in s.mix],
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
            s.logit_rows,
            s.prompt,
            s.length,
            tuple(decode(share, LoraWeight) for share in s.mix),
        )
        for s in message.spans
    )
    hidden = None
    data = bytearray(message.hidden)
    if data:
        dtype = DTYPES.get(message.dtype)
        if dtype is None or not message.width or len(data) % (message.width * dtype.itemsize):
            raise Interrupted("a frame's hidden states are malformed")
        hidden = torch.frombuffer(data, dtype=dtype).view(-1, message.width)
    return Frame(PlanId(message.plan), message.number, Batch(spans), hidden, message.seconds, message.error)
