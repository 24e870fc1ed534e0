"""Hidden states between stages, in a form that belongs to no backend."""

from collections.abc import Sequence
from dataclasses import dataclass

ITEM_BYTES = {"f32": 4, "bf16": 2, "f16": 2}


@dataclass(frozen=True, slots=True)
class HiddenStates:
    """A row-major, little-endian matrix of [rows, width] in host memory. Nobody writes to it."""

    dtype: str  # a key of ITEM_BYTES
    width: int
    data: bytes

    def __post_init__(self) -> None:
        if self.dtype not in ITEM_BYTES or self.width < 1 or len(self.data) % self._row_bytes:
            raise ValueError(
                f"{len(self.data)} bytes are not rows of {self.width} {self.dtype[:20]!r} values"
            )

    @property
    def rows(self) -> int:
        return len(self.data) // self._row_bytes

    def take(self, rows: Sequence[int]) -> "HiddenStates":
        size = self._row_bytes
        data = b"".join(self.data[row * size : (row + 1) * size] for row in rows)
        return HiddenStates(self.dtype, self.width, data)

    @property
    def _row_bytes(self) -> int:
        return self.width * ITEM_BYTES[self.dtype]
