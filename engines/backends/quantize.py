"""Turns weights into blocks. The C core and torch give the same bytes, so any node may do it."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from engines.backends.core import ops as core_ops
from engines.formats.matrix import GROUP, PANEL, dense_blocks, quantized_blocks
from engines.precision import Precision

# A q4 scale maps the group's extreme weight to one of these, whichever loses least.
Q4_TARGETS = (-8, -7, -7.5, -8.5, -9)


def to_blocks(precision: Precision, weights: Tensor) -> Tensor:
    """Converts [outputs, inputs] of any floating-point dtype."""
    outputs, inputs = weights.shape
    if outputs % PANEL or inputs % GROUP:
        weights = pad(weights, (0, -inputs % GROUP, 0, -outputs % PANEL))
    if not precision.quantized:
        return dense_blocks(precision, weights)
    available = core_ops.instruction_sets()
    if available:
        # A core of its own, so that converting never enters the one that a device's thread is using.
        core = core_ops.CoreOps(available[0], threads=1)
        return torch.from_numpy(core.quantize(precision, weights.detach().float().contiguous().numpy()))
    return quantize(precision, weights.float())


def quantize(precision: Precision, weights: Tensor) -> Tensor:
    """Quantizes in torch. It is the twin of core/csrc/quantize.h."""
    columns = weights.reshape(-1, GROUP).T.contiguous()  # [GROUP, all groups]
    low = columns.amin(0).clamp(max=0)
    high = columns.amax(0).clamp(min=0)
    extremes = torch.where(high >= -low, high, low)
    if precision is Precision.Q4:
        scales = _fit_q4_scales(columns, extremes).half()
        bounds = (-8, 7)
    else:
        scales = (extremes.abs() / 127).half()
        bounds = (-127, 127)
    levels = (columns * _invert(scales.float())).round().clamp(*bounds).to(torch.int8)
    rows = len(weights)
    return quantized_blocks(precision, levels.T.contiguous().view(rows, -1, GROUP), scales.view(rows, -1))


def _invert(scales: Tensor) -> Tensor:
    return torch.where(scales.abs() > 1e-30, 1 / scales, 0)


def _fit_q4_scales(columns: Tensor, extremes: Tensor) -> Tensor:
    best = torch.zeros_like(extremes)
    scales = torch.zeros_like(extremes)
    inverses = _invert(extremes)
    for target in Q4_TARGETS:
        product = torch.zeros_like(best)
        square = torch.zeros_like(best)
        inverse = inverses * target
        for w in columns:  # summed in the C core's order
            q = (w * inverse).round_().clamp_(-8, 7)
            weighted = w * w * q
            product += weighted * w
            square += weighted * q
        scale = product / square.clamp(min=1e-30)
        gain = scale * product
        scales = torch.where(gain > best, scale, scales)
        best = torch.maximum(gain, best)
    return scales
