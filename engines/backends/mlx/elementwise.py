"""Chains of elementwise steps, each of which MLX can compile into one kernel."""

import math
from collections.abc import Callable
from typing import ParamSpec

import mlx.core as mx

P = ParamSpec("P")

LEAST_PEAK = 1e-30  # keeps a row of zeros from being divided by zero


class Elementwise:
    """The chains, compiled or not. On a CPU, compiling would need a C++ compiler at run time."""

    def __init__(self, compiled: bool) -> None:
        def made(function: Callable[P, mx.array]) -> Callable[P, mx.array]:
            return mx.compile(function, shapeless=True) if compiled else function

        self.silu_gate = made(_silu_gate)
        self.gelu_gate = made(_gelu_gate)
        self.clamped_gate = made(_clamped_gate)
        self.sigmoid_gate = made(_sigmoid_gate)
        self.soft_cap = made(_soft_cap)
        self.rotate = made(_rotate)
        self.shrink = made(_shrink)
        self.grow = made(_grow)
        self.grow_and_add = made(_grow_and_add)
        self.dequantize = made(_dequantize)
        self.log_decays = made(_log_decays)


def _silu_gate(gate: mx.array, up: mx.array) -> mx.array:
    return gate * mx.sigmoid(gate) * up


def _gelu_gate(gate: mx.array, up: mx.array) -> mx.array:
    inner = math.sqrt(2 / math.pi) * (gate + 0.044715 * gate * gate * gate)
    return 0.5 * gate * (1 + mx.tanh(inner)) * up


def _clamped_gate(gate: mx.array, up: mx.array, limit: float, alpha: float) -> mx.array:
    gate = mx.minimum(gate, limit)
    return gate * mx.sigmoid(alpha * gate) * (mx.clip(up, -limit, limit) + 1)


def _sigmoid_gate(x: mx.array, gates: mx.array) -> mx.array:
    return x * mx.sigmoid(gates)


def _soft_cap(x: mx.array, cap: float) -> mx.array:
    return cap * mx.tanh(x / cap)


def _rotate(x: mx.array, partners: mx.array, cos: mx.array, sin: mx.array, rotated: mx.array) -> mx.array:
    return mx.where(rotated, x * cos + partners * sin, x)


def _shrink(x: mx.array, peaks: mx.array) -> mx.array:
    return (x / mx.maximum(peaks, LEAST_PEAK)).astype(mx.float16)


def _grow(y: mx.array, peaks: mx.array) -> mx.array:
    return y.astype(mx.float32) * peaks


def _grow_and_add(y: mx.array, peaks: mx.array, add: mx.array) -> mx.array:
    return y.astype(mx.float32) * peaks + add


def _dequantize(levels: mx.array, scales: mx.array) -> mx.array:
    return levels.astype(scales.dtype) * scales


def _log_decays(a: mx.array, rates: mx.array, biases: mx.array) -> mx.array:
    return rates * mx.logaddexp(a + biases, 0)
