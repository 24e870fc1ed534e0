"""What one tensor of a part is made from, and how it is stored."""

import math
from dataclasses import dataclass

from torch import Tensor

from engines.backends.sizes import matrix_bytes
from engines.conversion.source import WeightSource
from engines.formats.matrix import PANEL, Matrix, blocks_shape
from engines.precision import Format, Precision


@dataclass(frozen=True)
class Weight:
    """A plain f32 tensor, a matrix, or a stack of experts' matrices that each start a panel.

    Each group of sources is joined by row. A stack has either a group for each expert, or one source of
    three dimensions.
    """

    groups: tuple[tuple[WeightSource, ...], ...]
    form: Format | None = None  # None for a plain tensor
    verbatim: bool = False  # the sources are raw GGUF rows, whose levels and scales are kept as they are
    transposed: bool = False  # its one source holds [inputs, outputs]
    indexed: bool = False  # the stored blocks have a leading dimension, for the expert
    allows_infinity: bool = False  # it may hold a bound that is not in use

    @property
    def first(self) -> WeightSource:
        return self.groups[0][0]

    @property
    def from_stack(self) -> bool:
        """Says whether its matrices come from one source of three dimensions."""
        return len(self.first.shape) == 3

    @property
    def count(self) -> int:
        """The number of matrices."""
        return self.first.shape[0] if self.from_stack else len(self.groups)

    @property
    def inputs(self) -> int:
        return self.first.shape[-2 if self.transposed else -1]

    @property
    def outputs_each(self) -> int:
        return sum(source.shape[-1 if self.transposed else -2] for source in self.groups[0])

    @property
    def outputs(self) -> int:
        """The rows of the whole stack when it is taken as one matrix, with the padding between experts."""
        rows = self.outputs_each
        if self.count == 1:
            return rows
        return self.count * (rows + -rows % PANEL)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        if self.form is None:
            shape = self.first.shape
            if not shape:
                return ()
            return (sum(source.shape[0] for source in self.groups[0]), *shape[1:])
        if self.indexed:
            return (self.count, *blocks_shape(self.form, self.outputs_each, self.inputs))
        return blocks_shape(self.form, self.outputs, self.inputs)

    def size(self, backend: str) -> int:
        """Returns the bytes that it takes once the backend of that name has loaded it."""
        if self.form is None:
            return 4 * math.prod(self.stored_shape)
        return matrix_bytes(self.form, self.outputs, self.inputs, backend)

    def matrices(self, blocks: Tensor) -> list[Matrix]:
        """Returns a view of each matrix in the stored blocks."""
        assert self.form is not None
        shape = blocks_shape(self.form, self.outputs_each, self.inputs)
        if blocks.shape != self.stored_shape:
            raise ValueError(f"expected blocks of shape {self.stored_shape}, not {tuple(blocks.shape)}")
        return [Matrix(self.form, self.outputs_each, self.inputs, each) for each in blocks.view(-1, *shape)]


def vocabulary_precision(chosen: Precision) -> Precision:
    """Returns the precision of a matrix with a row for each token, where four bits cost too much quality."""
    return Precision.Q8 if chosen is Precision.Q4 else chosen
