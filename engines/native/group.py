"""Joins the values that the members of a group have computed. It only copies, so no bit changes."""

from collections.abc import Sequence

from engines.backends.ops import Ops, Value
from engines.buffers import ITEM_BYTES, HiddenStates
from engines.groups import Exchange

DTYPE = "f32"  # of the C core's values
VALUE_BYTES = ITEM_BYTES[DTYPE]


class Group:
    def __init__(self, ops: Ops[Value], rank: int, exchange: Exchange) -> None:
        self._ops = ops
        self._rank = rank
        self._exchange = exchange

    def gather_columns(self, own: Value, rows: int, widths: Sequence[int]) -> Value:
        """Returns every member's columns, side by side."""
        data = self._ops.download(own).data if widths[self._rank] else b""
        pieces = self._exchange.gather(data, [VALUE_BYTES * rows * width for width in widths])
        return self._ops.concat_columns(self._values(pieces, widths))

    def collect_columns(self, own: Value, widths: Sequence[int]) -> Value:
        """Returns every member's columns on the leader, and `own` elsewhere."""
        hidden = self._ops.download(own)
        pieces = self._exchange.collect(hidden.data, [VALUE_BYTES * hidden.rows * width for width in widths])
        return self._ops.concat_columns(self._values(pieces, widths)) if pieces else own

    def gather_rows(self, own: Value | None, counts: Sequence[int], width: int) -> Value:
        """Returns every member's rows, one member after another. `own` is None if this one has none."""
        data = b"" if own is None else self._ops.download(own).data
        pieces = self._exchange.gather(data, [VALUE_BYTES * count * width for count in counts])
        return self._ops.upload(HiddenStates(DTYPE, width, b"".join(pieces)), True)

    def _values(self, pieces: Sequence[bytes], widths: Sequence[int]) -> list[Value]:
        return [
            self._ops.upload(HiddenStates(DTYPE, width, piece), True)
            for piece, width in zip(pieces, widths, strict=True)
            if width
        ]
