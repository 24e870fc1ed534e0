"""One expert's matrices, on their way from a stored part to a device."""

from collections.abc import Sequence
from dataclasses import replace

from engines.backends.ops import Linear, Ops
from engines.backends.sizes import matrix_bytes, reads_in_place, scratch_bytes
from engines.formats.matrix import Matrix
from engines.offload.paging import Extent, extents
from engines.precision import KQuant


class Expert:
    """The C core reads the mapped file in place. Any other operations get a copy on their device.

    `read` may run on any thread, between `claim` and `open`. The rest is for the compute thread.
    """

    def __init__(self, matrices: Sequence[Matrix], pages: Sequence[Extent], ops: Ops) -> None:
        self._matrices = matrices
        self._pages = pages
        self._ops = ops
        self._claimed = False
        self._linears: list[Linear] = []
        self.size = sum(matrix_bytes(m.precision, m.outputs, m.inputs, ops.backend) for m in matrices)
        self.scratch = max(
            scratch_bytes(m.blocks.nbytes, m.outputs * m.inputs, ops.backend) for m in matrices
        )

    def on_disk(self) -> bool:
        return bool(self._pages) and self._pages[0].on_disk()

    def claim(self) -> None:
        self._claimed = True
        for extent in self._pages:
            extent.claim()

    def read(self) -> None:
        for extent in self._pages:
            extent.request()
        for extent in self._pages:
            extent.read()

    def open(self) -> Sequence[Linear]:
        """One for each matrix."""
        if not self._linears:
            self._linears = [self._linear(matrix) for matrix in self._matrices]
            if not reads_in_place(self._ops.backend):
                self._release()
        return self._linears

    def close(self) -> None:
        self._linears = []
        self._release()

    def _linear(self, matrix: Matrix) -> Linear:
        if reads_in_place(self._ops.backend):
            return self._ops.linear(matrix)
        # The device repacks it far faster than the host would. Only the host can requantize Q6_K.
        device = "cpu" if matrix.precision is KQuant.Q6_K else self._ops.device
        return self._ops.linear(replace(matrix, blocks=matrix.blocks.to(device, copy=True)))

    def _release(self) -> None:
        for extent in self._pages if self._claimed else ():
            extent.release()
        self._claimed = False


def stored_experts(matrices: Sequence[Sequence[Matrix]], mapped: bool, ops: Ops) -> list[Expert]:
    """From each one's matrices. Unless those are `mapped` from a file, they stay in host memory."""
    if not mapped:
        return [Expert(own, (), ops) for own in matrices]
    pages = iter(extents(matrix.blocks for own in matrices for matrix in own))
    return [Expert(own, [next(pages) for _ in own], ops) for own in matrices]
