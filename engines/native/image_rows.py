"""Puts an image encoder's rows among the tokens' own, and gives them their places in multimodal RoPE."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from engines.backends.ops import Heads, Ops, Rotary, Value
from engines.batch import Batch, ImageRows, Span
from engines.buffers import HiddenStates


def with_embeddings(h: Value, batch: Batch, ops: Ops[Value], exact: bool) -> Value:
    """Returns the tokens' embeddings, with the encoder's in the image rows."""
    images = batch.images
    if images is None or images.embeddings is None:
        return h
    return _replaced(h, _upload(images, images.embeddings, ops, exact), batch, ops)


def with_addition(h: Value, batch: Batch, layer: int, ops: Ops[Value], exact: bool) -> Value:
    """Qwen3-VL's DeepStack: adds the encoder's features for the shard's `layer`th layer to the image rows."""
    images = batch.images
    if images is None or layer >= len(images.additions):
        return h
    added = ops.add(ops.take_rows(h, images.rows), _upload(images, images.additions[layer], ops, exact))
    return _replaced(h, added, batch, ops)


def prepare_rope(ops: Ops[Value], heads: Heads, rotary: Rotary, batch: Batch) -> Callable[[Value], Value]:
    """Like `ops.rope`, for spans that may have places in a grid.

    Rotations add up. So every pair of dimensions turns by the row's position, and then the pairs of each of the
    grid's axes turn by its offset along that axis. A text row's offsets are 0, which leaves its bits as they were.
    """
    if not any(span.places for span in batch.spans):
        return ops.rope(heads, rotary, batch)
    ropes = [ops.rope(heads, rotary, _along(batch, 0))]
    for axis in (1, 2):
        if any(any(span.places[axis::3]) for span in batch.spans):
            ropes.append(ops.rope(heads, _of_axis(rotary, axis), _along(batch, axis)))

    def rope(qkv: Value) -> Value:
        for each in ropes:
            qkv = each(qkv)
        return qkv

    return rope


def _of_axis(rotary: Rotary, axis: int) -> Rotary:
    """The axes take turns at the pairs, each until it has had its section."""
    own = range(axis, 3 * rotary.sections[axis], 3)
    return Rotary(tuple(f if pair in own else 0 for pair, f in enumerate(rotary.frequencies)))


def _along(batch: Batch, axis: int) -> Batch:
    """Returns a batch whose rows' positions are their places along the axis. Only RoPE may read it."""
    spans: list[Span] = []
    for span in batch.spans:
        if span.places or axis:
            places: Sequence[int] = span.places[axis::3] or [0] * span.count
            spans += (replace(span, position=place, count=1) for place in places)
        else:
            spans.append(span)
    return Batch(tuple(spans))


def _upload(images: ImageRows, values: HiddenStates, ops: Ops[Value], exact: bool) -> Value:
    if values.rows != len(images.rows):
        raise ValueError(f"expected features for {len(images.rows)} image rows, not {values.rows}")
    return ops.upload(values, exact)


def _replaced(h: Value, values: Value, batch: Batch, ops: Ops[Value]) -> Value:
    assert batch.images
    order = list(range(batch.rows))
    for index, row in enumerate(batch.images.rows, batch.rows):
        order[row] = index
    return ops.take_rows(ops.concat_rows([h, values]), order)
