"""Rearranges stored blocks into MLX's arrays. It needs only torch.

A panel holds its rows of each array in turn: the weights or levels, any scales, and any biases. A row's levels are
one little-endian stream of bits.
"""

import torch
from torch import Tensor

from engines.backends.layout import Layout
from engines.backends.mlx.sizes import AFFINE_BITS, SUPPORTED
from engines.formats.layouts import GROUP, PANEL, has_whole_groups, level_table
from engines.formats.matrix import DENSE_DTYPES, Matrix
from engines.precision import GgufType

LARGEST_BYTE = 255
SMALLEST_F16 = 2.0**-24


def arrange(matrix: Matrix) -> Tensor:
    """Returns uint8 [panels, bytes]. It raises ValueError for a format that MLX can't hold."""
    form = matrix.precision
    if form not in SUPPORTED:
        raise ValueError(f"MLX has no form for {form} weights")
    panels = len(matrix.blocks)
    if form in DENSE_DTYPES:
        tiled = matrix.blocks.view(DENSE_DTYPES[form]).unflatten(2, (GROUP, PANEL))
        arrays = [tiled.permute(0, 3, 1, 2)]
    else:
        levels, scales, minimums = matrix.levels(torch.arange(panels * PANEL))
        if form is GgufType.MXFP4:
            arrays = _mxfp4(levels, scales)
        elif has_whole_groups(form):
            arrays = _affine(levels, scales, minimums, AFFINE_BITS[form])
        else:
            arrays = _requantized((levels * scales[:, :, None]).view(len(levels), -1, GROUP))
    return torch.cat([array.contiguous().view(panels, -1).view(torch.uint8) for array in arrays], dim=1)


LAYOUT = Layout("mlx-1", arrange)


def _affine(levels: Tensor, scales: Tensor, minimums: Tensor | None, bits: int) -> list[Tensor]:
    """Keeps every level. MLX's have no sign, so a format without minimums gets a bias that takes its place."""
    if minimums is not None:
        return [_packed(levels.view(torch.uint8), bits), scales.half(), (-minimums).half()]
    middle = 1 << bits - 1
    unsigned = levels.view(torch.uint8) + middle
    return [_packed(unsigned, bits), scales.half(), (-middle * scales).half()]


def _requantized(groups: Tensor) -> list[Tensor]:
    """Spreads eight bits over each group's range. The levels are chosen for the scale and bias as f16 holds them."""
    biases = groups.amin(dim=2).half()
    above = groups - biases[:, :, None]
    # The addend keeps a tiny scale from being rounded down, which would cut off the group's largest weights.
    scales = (above.amax(dim=2).clamp(min=0) / LARGEST_BYTE + SMALLEST_F16).half()
    levels = above.div_(scales[:, :, None]).round_().clamp_(0, LARGEST_BYTE)
    return [levels.to(torch.uint8), scales, biases]


def _mxfp4(levels: Tensor, scales: Tensor) -> list[Tensor]:
    """Recovers the codes and exponents, which MLX reads as GGUF does."""
    table = level_table(GgufType.MXFP4)
    assert table is not None
    magnitudes = torch.from_numpy(table[:8].copy())
    codes = torch.bucketize(levels.abs(), magnitudes, out_int32=True).to(torch.uint8)
    signs = (levels < 0).to(torch.uint8) << 3
    exponents = torch.frexp(scales).exponent + 127
    return [_packed(codes | signs, 4), exponents.to(torch.uint8)]


def _packed(levels: Tensor, bits: int) -> Tensor:
    """Packs uint8 [rows, ...] into so many bits each, the first lowest."""
    if bits == 8:
        return levels
    if bits == 4:
        return levels[..., ::2] | levels[..., 1::2] << 4
    eights = levels.reshape(-1, 8).long()
    words = (eights << bits * torch.arange(8)).sum(dim=1, keepdim=True)
    return words.view(torch.uint8)[:, :bits]
