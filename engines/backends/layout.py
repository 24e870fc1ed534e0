"""A backend's own arrangement of a matrix's bytes, which a node makes once and stores beside the part."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from engines.formats.matrix import PANEL, Matrix
from engines.formats.pieces import Pieces, whole

SLICE_WEIGHTS = 1 << 20  # that are rearranged at a time, to stay in the cache


@dataclass(frozen=True)
class Layout:
    """It keeps each panel's bytes together, so that an expert is a slice of its stack. It needs no device."""

    name: str  # part of a file's name. Other bytes need another name.
    arrange: Callable[[Matrix], Tensor]  # gives uint8 [panels, bytes], for a matrix of whole panels
    has_gguf_rows: bool = False  # a quantized matrix is GGUF's own rows, so a GGUF's needs no arranging

    def pieces(self, matrix: Matrix) -> Pieces:
        panel_bytes = self.arrange(matrix.from_panel(0, PANEL)).shape[1]
        return Pieces((len(matrix.blocks), panel_bytes), self._slices(matrix))

    def of(self, matrix: Matrix) -> Tensor:
        """Returns the matrix in this layout: as it was stored, or else arranged now."""
        return whole(self.pieces(matrix)) if matrix.laid_out is None else matrix.laid_out

    def _slices(self, matrix: Matrix) -> Iterator[Tensor]:
        panels = len(matrix.blocks)
        step = max(1, SLICE_WEIGHTS // matrix.inputs // PANEL)
        for first in range(0, panels, step):
            yield self.arrange(matrix.from_panel(first, PANEL * min(step, panels - first)))
