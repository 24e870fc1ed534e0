"""Sources whose values a checkpoint holds in another form or order."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from engines.conversion.source import WeightSource
from engines.errors import ModelError
from engines.formats.checkpoint import Checkpoint

MXFP4_GROUP = 32
MXFP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # of a nibble's low three bits; the fourth is its sign
MXFP4_EXPONENT_BIAS = 127
_HEADS_AT_ONCE = 32  # one alone is too small for a request to the hub


def mxfp4_source(checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> WeightSource:
    """Decodes experts to [experts, inputs, outputs].

    They are stored by output, as pairs of 4-bit floats with a power of two for each group.
    """
    experts, inputs, outputs = shape
    _expect_mxfp4(checkpoint, name, experts, inputs, outputs)

    def read(step: int) -> Iterator[Tensor]:
        values = torch.tensor([*MXFP4_MAGNITUDES, *(-value for value in MXFP4_MAGNITUDES)])
        pairs = torch.cartesian_prod(values, values).flip(1)  # by byte, low nibble first
        for at in range(0, experts, step):
            end = min(at + step, experts)
            blocks = checkpoint.rows(f"{name}_blocks", at, end)
            exponents = checkpoint.rows(f"{name}_scales", at, end).float() - MXFP4_EXPONENT_BIAS
            weights = torch.embedding(pairs, blocks.int()).flatten(3).mul_(exponents.exp2()[..., None])
            yield weights.flatten(2).mT

    return WeightSource(f"{name}_blocks", shape, read, checkpoint.entries[f"{name}_blocks"].file)


def raw_mxfp4_source(checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> WeightSource:
    """Reads the experts that `mxfp4_source` decodes as GGUF's blocks: uint8 [experts, outputs, bytes of a row].

    A byte of the checkpoint holds two neighbouring levels, and one of GGUF's holds two that are 16 apart.
    """
    experts, inputs, outputs = shape
    _expect_mxfp4(checkpoint, name, experts, inputs, outputs)

    def read(step: int) -> Iterator[Tensor]:
        for at in range(0, experts, step):
            end = min(at + step, experts)
            first, second = checkpoint.rows(f"{name}_blocks", at, end).chunk(2, dim=3)
            exponents = checkpoint.rows(f"{name}_scales", at, end)
            even = first & 0x0F | second << 4
            odd = first >> 4 | second & 0xF0
            levels = torch.stack([even, odd], dim=4).flatten(3)
            yield torch.cat([exponents[..., None], levels], dim=3).flatten(2)

    file = checkpoint.entries[f"{name}_blocks"].file
    return WeightSource(f"{name}_blocks", (experts, outputs, inputs), read, file)


def _expect_mxfp4(checkpoint: Checkpoint, name: str, experts: int, inputs: int, outputs: int) -> None:
    groups = (experts, outputs, inputs // MXFP4_GROUP)
    for suffix, expected in (("_blocks", (*groups, MXFP4_GROUP // 2)), ("_scales", groups)):
        entry = checkpoint.entries.get(name + suffix)
        if entry is None or entry.dtype != "U8" or entry.shape != expected or inputs % MXFP4_GROUP:
            raise ModelError(f"MXFP4 needs {name}{suffix} as U8 of shape {list(expected)}")


def deinterleaved(source: WeightSource, dim: int = -1) -> WeightSource:
    """Puts the even indices of a dimension before the odd ones."""

    def read(step: int) -> Iterator[Tensor]:
        for rows in source.read(step):
            by_dim = rows.movedim(dim, 0)
            yield torch.cat([by_dim[::2].movedim(0, dim), by_dim[1::2].movedim(0, dim)], dim=dim)

    return replace(source, read=read, read_range=None)


def head_slices(source: WeightSource, heads: int, within: slice) -> WeightSource:
    """Makes a stack from a matrix whose rows are by head, with the same slice of each head's rows."""
    rows, inputs = source.shape
    each = rows // heads

    def read(step: int) -> Iterator[Tensor]:
        for some in source.read(_HEADS_AT_ONCE * step * each):
            yield from some.view(-1, each, inputs)[:, within].split(step)

    return replace(source, shape=(heads, len(range(each)[within]), inputs), read=read, read_range=None)
