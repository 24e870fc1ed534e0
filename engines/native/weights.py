"""Converts a checkpoint's tensors into the vectors and matrices that a part stores."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from engines.backends.quantize import to_blocks
from engines.backends.torch.packed_linear import packed_bytes
from engines.errors import ModelError
from engines.formats.checkpoint import Checkpoint
from engines.formats.ggml import GGML_FORMATS, from_ggml
from engines.formats.matrix import PANEL, blocks_shape
from engines.formats.pieces import READ_WEIGHTS, Pieces
from engines.precision import Format, Precision

CONVERT_ROWS = 4 * PANEL  # at a time, to stay in the cache


@dataclass(frozen=True)
class Source:
    """A tensor of the checkpoint or, with `expert`, one matrix out of a stack of them."""

    name: str
    shape: tuple[int, ...]
    expert: int | None = None

    @property
    def rows(self) -> int:
        return self.shape[self.expert is not None]


@dataclass(frozen=True)
class Weight:
    """One f32 vector, or one matrix. Each pile's sources are joined by row, and each pile starts a panel."""

    piles: tuple[tuple[Source, ...], ...]
    form: Format | None = None  # None for a vector
    kept: bool = False  # the checkpoint's own levels are kept, not quantized again

    @property
    def sources(self) -> Iterator[Source]:
        return itertools.chain(*self.piles)

    @property
    def inputs(self) -> int:
        return self.piles[0][0].shape[-1]

    @property
    def outputs(self) -> int:
        rows = sum(source.rows for source in self.piles[0])
        return rows if len(self.piles) == 1 else len(self.piles) * (rows + -rows % PANEL)

    def size(self, on_core: bool) -> int:
        if self.form is None:
            return 4 * self.outputs
        if self.form.quantized and not on_core:
            return packed_bytes(self.form, self.outputs, self.inputs)
        return math.prod(blocks_shape(self.form, self.outputs, self.inputs))


def stored_format(dtype: str) -> Format:
    """The format for a GGUF's tensor of that type. Types without a kernel become q8."""
    return GGML_FORMATS.get(dtype) or {
        "F32": Precision.F32,
        "F16": Precision.BF16,
        "BF16": Precision.BF16,
    }.get(dtype, Precision.Q8)


def convert(weight: Weight, checkpoint: Checkpoint) -> Tensor | Pieces:
    if weight.form is None:
        return torch.cat([rows for source in weight.sources for rows in _slices(source, checkpoint, False)])
    shape = blocks_shape(weight.form, weight.outputs, weight.inputs)
    return Pieces(shape, _blocks(weight, weight.form, checkpoint))


def _blocks(weight: Weight, form: Format, checkpoint: Checkpoint) -> Iterator[Tensor]:
    for pile in weight.piles:
        for rows in _whole_panels(
            rows for source in pile for rows in _slices(source, checkpoint, weight.kept)
        ):
            yield from_ggml(form, rows) if weight.kept else to_blocks(Precision(form), rows)


def _slices(source: Source, checkpoint: Checkpoint, raw: bool) -> Iterator[Tensor]:
    read = checkpoint.raw_rows if raw else checkpoint.rows
    if source.expert is None:
        step = max(1, READ_WEIGHTS // math.prod(source.shape[1:]) // PANEL) * PANEL
        pieces = (read(source.name, at, min(at + step, source.rows)) for at in range(0, source.rows, step))
    else:
        pieces = (matrix for matrix in read(source.name, source.expert, source.expert + 1))
    for piece in pieces:
        for some in piece.split(CONVERT_ROWS) if piece.dim() > 1 else [piece]:
            rows = some if raw else some.float()
            if not (raw or rows.sum().isfinite()):
                file = checkpoint.entries[source.name].file
                raise ModelError(f"{source.name} holds values that are not finite: {file} is damaged")
            yield rows


def _whole_panels(slices: Iterator[Tensor]) -> Iterator[Tensor]:
    """The same rows, cut only between panels."""
    spare = None
    for rows in slices:
        joined = rows if spare is None else torch.cat([spare, rows])
        whole = len(joined) // PANEL * PANEL
        spare = joined[whole:] if whole < len(joined) else None
        if whole:
            yield joined[:whole]
    if spare is not None:
        yield spare
