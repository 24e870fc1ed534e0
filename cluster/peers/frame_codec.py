"""Converts between frames and their protobuf messages. It runs for every token, so it is written out by hand."""

import struct

from cluster.peers import ringlet_pb2 as pb
from cluster.protocol.errors import Interrupted
from cluster.protocol.frame import Frame, FrameSpan, Transfer
from engines.batch import ImageRows, LoraWeight, Save
from engines.buffers import HiddenStates
from engines.kv_pools import StateKind
from topology.state import PlanId


def encode_frame(frame: Frame) -> pb.Frame:
    message = pb.Frame(
        plan=frame.plan, number=frame.number, seconds=frame.seconds, error=frame.error, kv_from=frame.kv_from
    )
    for span in frame.spans:
        added = message.spans.add(
            slot=span.slot,
            position=span.position,
            count=span.rows,
            first_page=span.first_page,
            pages=struct.pack(f"<{len(span.pages)}i", *span.pages),
            logit_rows=span.logit_rows,
            prompt=span.prompt,
            length=span.length,
            window_pages=span.window_pages,
            source_cell=span.source_cell,
            places=span.places,
            bidirectional=span.bidirectional,
        )
        for save in span.saves:
            added.saves.add(position=save.position, cell=save.cell)
        for lora in span.mix:
            added.mix.add(adapter=lora.adapter, weight=lora.weight)
    for transfer in frame.to_store:
        message.to_store.add(pool=transfer.pool, page=transfer.page, key=transfer.key)
    for transfer in frame.to_load:
        message.to_load.add(pool=transfer.pool, page=transfer.page, key=transfer.key)
    message.not_loaded.extend(frame.not_loaded)
    if frame.kept_pages:
        message.kept_pages = frame.kept_pages
    if frame.hidden is not None and frame.hidden.data:
        message.dtype = frame.hidden.dtype
        message.width = frame.hidden.width
        message.hidden = frame.hidden.data
    if frame.images:
        message.image_rows.extend(frame.images.rows)
        message.image_additions.extend(addition.data for addition in frame.images.additions)
    return message


def decode_frame(message: pb.Frame) -> Frame:
    """Checks that the bytes make a frame. The stage checks that the frame makes sense."""
    data = message.hidden
    try:
        hidden = HiddenStates(message.dtype, message.width, data) if data else None
        images = _decode_images(message) if message.image_rows else None
    except ValueError:
        raise Interrupted("a frame's hidden states are malformed") from None
    return Frame(
        plan=PlanId(message.plan),
        number=message.number,
        spans=tuple(map(_decode_span, message.spans)),
        hidden=hidden,
        seconds=message.seconds,
        error=message.error,
        kv_from=message.kv_from,
        kept_pages=message.kept_pages,
        to_store=tuple(map(_decode_transfer, message.to_store)),
        to_load=tuple(map(_decode_transfer, message.to_load)),
        not_loaded=tuple(message.not_loaded),
        images=images,
    )


def frame_to_bytes(frame: Frame) -> bytes:
    return encode_frame(frame).SerializeToString()


def frame_from_bytes(data: bytes) -> Frame:
    return decode_frame(pb.Frame.FromString(data))


def _decode_images(message: pb.Frame) -> ImageRows:
    additions = tuple(HiddenStates("f32", message.width, data) for data in message.image_additions)
    return ImageRows(tuple(message.image_rows), None, additions)


def _decode_transfer(transfer: pb.Transfer) -> Transfer:
    if transfer.pool >= len(StateKind):
        raise Interrupted("a frame names an unknown pool")
    return Transfer(StateKind(transfer.pool), transfer.page, transfer.key)


def _decode_span(span: pb.Span) -> FrameSpan:
    pages = span.pages
    if len(pages) % 4:
        raise Interrupted("a frame's page list is malformed")
    return FrameSpan(
        slot=span.slot,
        position=span.position,
        rows=span.count,
        first_page=span.first_page,
        pages=struct.unpack(f"<{len(pages) // 4}i", pages),
        logit_rows=span.logit_rows,
        prompt=span.prompt,
        length=span.length,
        mix=tuple([LoraWeight(lora.adapter, lora.weight) for lora in span.mix]),
        window_pages=tuple(span.window_pages),
        source_cell=span.source_cell,
        saves=tuple([Save(save.position, save.cell) for save in span.saves]),
        places=tuple(span.places),
        bidirectional=span.bidirectional,
    )
