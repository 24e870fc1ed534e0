"""A mixture of experts whose choices never leave the device."""

import mlx.core as mx

from engines.backends.mlx.arithmetic import Arithmetic
from engines.backends.mlx.matrices import LoadedMatrix
from engines.backends.ops import ExpertVectors, Floats, Mixture
from engines.formats.matrix import Matrix

SORTED_CHOICES = 64  # from so many on, rows are sorted by expert, so that Metal reads each expert once


class Router:
    """Chooses each row's experts from its logits."""

    def __init__(self, mixture: Mixture, vectors: ExpertVectors) -> None:
        self._mixture = mixture
        self._choice_bias = _loaded(vectors.choice_bias)
        self._scales = _loaded(vectors.scales)

    def __call__(self, logits: mx.array) -> tuple[mx.array, mx.array]:
        """Returns the experts, best first, and their weights. Both are [rows, chosen]."""
        mixture = self._mixture
        scores = mx.sigmoid(logits) if mixture.sigmoid else mx.softmax(logits, axis=1)
        merits = scores if self._choice_bias is None else scores + self._choice_bias
        if mixture.chosen_groups < mixture.groups:
            merits = self._within_best_groups(merits)
        choices = mx.argsort(-merits, axis=1)[:, : mixture.chosen]
        weights = mx.take_along_axis(scores, choices, axis=1)
        if mixture.normalize:
            weights = weights / (weights.sum(axis=1, keepdims=True) + 1e-20)  # every sigmoid may be 0
        if self._scales is not None:
            weights = weights * self._scales[choices]
        return choices, weights

    def _within_best_groups(self, merits: mx.array) -> mx.array:
        grouped = mx.unflatten(merits, 1, (self._mixture.groups, -1))
        group_merits = mx.topk(grouped, 2, axis=2).sum(axis=2, keepdims=True)
        ranks = mx.argsort(mx.argsort(-group_merits, axis=1), axis=1)
        return mx.where(ranks < self._mixture.chosen_groups, grouped, -mx.inf).flatten(1)


class Experts:
    """The function that `Ops.experts` returns."""

    def __init__(
        self, arithmetic: Arithmetic, mixture: Mixture, gate_up: Matrix, down: Matrix, vectors: ExpertVectors
    ) -> None:
        self._elementwise = arithmetic.elementwise
        self._mixture = mixture
        self._router = Router(mixture, vectors)
        self._gate_up = LoadedMatrix(gate_up, arithmetic, mixture.experts, 2 * mixture.mlp_width)
        self._down = LoadedMatrix(down, arithmetic, mixture.experts, gate_up.inputs)
        self._gate_up_bias = _loaded(vectors.gate_up_bias)
        self._down_bias = _loaded(vectors.down_bias)

    def __call__(self, x: mx.array, logits: mx.array) -> mx.array:
        choices, weights = self._router(logits)
        if choices.size < SORTED_CHOICES:
            return mix(self._run(x[:, None, None], choices, in_order=False), weights)
        flat = choices.flatten()
        order = mx.argsort(flat)
        outputs = self._run(x[order // self._mixture.chosen][:, None], flat[order], in_order=True)
        return mix(outputs[mx.argsort(order)], weights)

    def _run(self, x: mx.array, choices: mx.array, in_order: bool) -> mx.array:
        """Takes [..., 1, width], and gives one such row for each choice."""
        both = self._gate_up.gathered(x, choices, in_order)
        if self._gate_up_bias is not None:
            both = both + self._gate_up_bias[choices][..., None, :]
        y = self._down.gathered(self._activate(both), choices, in_order)
        return y if self._down_bias is None else y + self._down_bias[choices][..., None, :]

    def _activate(self, both: mx.array) -> mx.array:
        gate, up = mx.split(both, 2, axis=-1)
        clamp = self._mixture.clamp
        if clamp:
            return self._elementwise.clamped_gate(gate, up, clamp.limit, clamp.alpha)
        if self._mixture.gelu:
            return self._elementwise.gelu_gate(gate, up)
        return self._elementwise.silu_gate(gate, up)


def mix(outputs: mx.array, weights: mx.array) -> mx.array:
    """Sums each row's outputs, which lie together, by their weights of [rows, chosen]."""
    by_row = outputs.reshape(*weights.shape, outputs.shape[-1])
    return (by_row * weights[:, :, None]).sum(axis=1)


def _loaded(values: Floats | None) -> mx.array | None:
    return None if values is None else mx.array(values)
