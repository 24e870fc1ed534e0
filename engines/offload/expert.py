"""One expert's matrices, on their way from a stored part to a device."""

from collections.abc import Callable, Sequence
from typing import Any

from engines.backends.interface import TensorOps
from engines.backends.ops import Ops
from engines.backends.sizes import matrix_bytes, reads_in_place, scratch_bytes
from engines.formats.matrix import Matrix
from engines.formats.paging import Extent, extents

# One of an expert's matrices as a function, over the values of the operations that opened it.
ExpertLinear = Callable[[Any], Any]


class Expert:
    """One expert. The C core reads its mapped file in place, and any other backend gets a copy.

    `read` only brings the file's pages into host memory, and may run on any thread between `pin` and `open`.
    The rest is for the device's thread.
    """

    def __init__(
        self, matrices: Sequence[Matrix], pages: Sequence[Extent], ops: Ops[Any] | TensorOps
    ) -> None:
        self._matrices = matrices
        self._pages = pages
        self._ops = ops
        self._pinned = False
        self._linears: list[ExpertLinear] = []
        self.size = sum(matrix_bytes(m.precision, m.outputs, m.inputs, ops.backend) for m in matrices)
        self.scratch = max(
            scratch_bytes(m.blocks.nbytes, m.outputs * m.inputs, ops.backend) for m in matrices
        )

    def on_disk(self) -> bool:
        return bool(self._pages) and self._pages[0].on_disk()

    def pin(self) -> None:
        self._pinned = True
        for extent in self._pages:
            extent.pin()

    def read(self) -> None:
        for extent in self._pages:
            extent.request()
        for extent in self._pages:
            extent.read()

    def open(self) -> Sequence[ExpertLinear]:
        """Puts the matrices on the device, unless they are there, and returns a function for each."""
        if not self._linears:
            self._linears = [self._ops.expert_linear(matrix) for matrix in self._matrices]
            if not reads_in_place(self._ops.backend):
                self._release()
        return self._linears

    def close(self) -> None:
        self._linears = []
        self._release()

    def _release(self) -> None:
        if self._pinned:
            for extent in self._pages:
                extent.release()
        self._pinned = False


def stored_experts(
    matrices: Sequence[Sequence[Matrix]], mapped: bool, ops: Ops[Any] | TensorOps
) -> list[Expert]:
    """Makes experts from their matrices, which stay in host memory unless they are `mapped` from a file."""
    if not mapped:
        return [Expert(own, (), ops) for own in matrices]
    pages = iter(extents(matrix.blocks for own in matrices for matrix in own))
    return [Expert(own, [next(pages) for _ in own], ops) for own in matrices]
