"""Reads a weight's sources a slice at a time, and turns them into the kernels' blocks."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from engines.backends.quantize import to_blocks
from engines.conversion.source import WeightSource
from engines.conversion.weight import Weight
from engines.errors import ModelError
from engines.formats.ggml import from_ggml, has_finite_scales, row_bytes
from engines.formats.matrix import GROUP, PANEL
from engines.formats.pieces import Pieces
from engines.precision import Format, Precision

READ_WEIGHTS = 1 << 22  # at a time, which bounds the memory that converting takes
CONVERT_ROWS = 4 * PANEL  # at a time, to stay in the cache


def convert(weight: Weight) -> Tensor | Pieces:
    """Returns the tensor to store. A matrix is read only as its pieces are asked for."""
    if weight.form is None:
        slices = [
            _checked(rows, source, weight.allows_infinity)
            for source in weight.groups[0]
            for rows in _slices(source, multiple=1)
        ]
        return torch.cat(slices).view(weight.stored_shape)
    return Pieces(weight.stored_shape, _blocks(weight, weight.form))


def gguf_rows(weight: Weight) -> Pieces:
    """Returns a verbatim weight's bytes as the file has them, by panel. Zeros fill each matrix's last panel."""
    assert weight.form and weight.verbatim
    panels = -(-weight.outputs // PANEL)
    return Pieces((panels, PANEL * row_bytes(weight.form, weight.inputs)), _raw_panels(weight))


def _raw_panels(weight: Weight) -> Iterator[Tensor]:
    if weight.from_stack:
        slices: Iterable[Tensor] = (matrix for (matrix,) in weight.first.read(1))
    else:
        slices = (rows for group in weight.groups for rows in _whole_panels(_joined_rows(group, weight.form)))
    for rows in slices:
        yield pad(rows, (0, 0, 0, -len(rows) % PANEL))


def _blocks(weight: Weight, form: Format) -> Iterator[Tensor]:
    first = weight.first
    if weight.from_stack:
        for (matrix,) in first.read(1):
            if weight.verbatim:
                yield from_ggml(form, _checked_raw(matrix, first, form))
            else:
                yield from _matrix_blocks(form, first, matrix.T if weight.transposed else matrix)
    elif weight.transposed:
        yield _transposed_blocks(weight, form)
    else:
        for sources in weight.groups:
            for rows in _whole_panels(_joined_rows(sources, form if weight.verbatim else None)):
                yield from_ggml(form, rows) if weight.verbatim else to_blocks(Precision(form), rows)


def _matrix_blocks(form: Format, source: WeightSource, matrix: Tensor) -> Iterator[Tensor]:
    for rows in matrix.split(CONVERT_ROWS):
        yield to_blocks(Precision(form), _checked(rows, source).contiguous())


def _transposed_blocks(weight: Weight, form: Format) -> Tensor:
    """Converts a matrix that is stored by input. Each slice adds to every panel, so all are held at once."""
    blocks = torch.empty(weight.stored_shape, dtype=torch.uint8)
    start = 0
    for columns in _slices(weight.first, multiple=GROUP):
        converted = torch.cat(list(_matrix_blocks(form, weight.first, columns.T)))
        end = start + converted.shape[1]
        blocks[:, start:end] = converted
        start = end
    return blocks


def _joined_rows(sources: Sequence[WeightSource], raw_form: Format | None) -> Iterator[Tensor]:
    """Yields the sources' rows as f32 or, if they are of a `raw_form`, as the file's bytes."""
    for source in sources:
        for some in _slices(source, multiple=PANEL):
            for rows in some.split(CONVERT_ROWS):
                yield _checked_raw(rows, source, raw_form) if raw_form else _checked(rows, source)


def _slices(source: WeightSource, multiple: int) -> Iterator[Tensor]:
    """Reads about READ_WEIGHTS at a time. The rows of each slice but the last are a multiple of that number."""
    rows = READ_WEIGHTS // math.prod(source.shape[1:])
    return source.read(max(1, rows // multiple) * multiple)


def _checked(values: Tensor, source: WeightSource, allows_infinity: bool = False) -> Tensor:
    """Returns the values as f32. It raises ModelError if they are not finite."""
    values = values.float()
    total = values.sum()
    if total.isnan() or (total.isinf() and not allows_infinity):
        raise _not_finite(source)
    return values


def _checked_raw(rows: Tensor, source: WeightSource, form: Format) -> Tensor:
    if not has_finite_scales(form, rows):
        raise _not_finite(source)
    return rows


def _not_finite(source: WeightSource) -> ModelError:
    return ModelError(f"{source.name} holds values that are not finite: {source.file} is damaged")


def _whole_panels(slices: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yields the same rows, cut only between panels."""
    spare = None
    for rows in slices:
        joined = rows if spare is None else torch.cat([spare, rows])
        whole = len(joined) // PANEL * PANEL
        spare = joined[whole:] if whole < len(joined) else None
        if whole:
            yield joined[:whole]
    if spare is not None:
        yield spare
