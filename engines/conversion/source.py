"""Where a weight's values come from."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from engines.formats.checkpoint import Checkpoint, expect


@dataclass(frozen=True)
class WeightSource:
    """A tensor that has not been read yet."""

    name: str
    shape: tuple[int, ...]
    # Reads all of it, that many indices of its outermost dimension at a time. A scalar comes as one row.
    read: Callable[[int], Iterator[Tensor]]
    file: str = "the checkpoint"  # what an error blames for its values
    read_range: Callable[[int, int], Tensor] | None = None  # reads only those indices, if that can be done


def checkpoint_source(
    checkpoint: Checkpoint, name: str, shape: tuple[int, ...], raw: bool = False
) -> WeightSource:
    """Returns one of the checkpoint's tensors. It raises ModelError unless that is there, in that shape.

    With `raw`, its rows come as the bytes that the file holds.
    """
    entry = expect(checkpoint, name, shape)
    read_rows = checkpoint.raw_rows if raw else checkpoint.rows
    rows = shape[0] if shape else 1
    read = functools.partial(_read, read_rows, name, rows)
    return WeightSource(name, shape, read, entry.file, functools.partial(read_rows, name))


def _read(read_rows: Callable[[str, int, int], Tensor], name: str, rows: int, step: int) -> Iterator[Tensor]:
    for start in range(0, rows, step):
        yield read_rows(name, start, min(start + step, rows))
