"""Runs a mixture's experts one at a time, over any backend's operations."""

from collections.abc import Callable, Sequence
from typing import Generic

import numpy as np
from numpy.typing import NDArray

from engines.backends.ops import ExpertVectors, Mixture, Ops, V


class ExpertRunner(Generic[V]):
    """What one mixture does between its experts' matrices: their biases and their activation."""

    def __init__(self, ops: Ops[V], mixture: Mixture, vectors: ExpertVectors) -> None:
        self._ops = ops
        self._mixture = mixture
        self._gate_up_biases = (
            [] if vectors.gate_up_bias is None else list(map(ops.bias, vectors.gate_up_bias))
        )
        self._down_biases = [] if vectors.down_bias is None else list(map(ops.bias, vectors.down_bias))

    def run(
        self, x: V, choices: NDArray[np.integer], matrices_of: Callable[[int], Sequence[Callable[[V], V]]]
    ) -> V:
        """Runs each chosen expert on the rows that chose it, and returns the outputs as `Ops.mix` takes them.

        `matrices_of` gives an expert's `gate_up` and `down`. They are let go of before the next are asked for.
        """
        ops = self._ops
        flat = choices.ravel()
        order = np.argsort(flat, kind="stable")
        grouped = ops.take_rows(x, (order // choices.shape[1]).tolist())
        outputs = []
        start = 0
        for expert, count in enumerate(np.bincount(flat).tolist()):
            if count:
                rows = ops.take_rows(grouped, range(start, start + count))
                outputs.append(self._run_one(expert, rows, *matrices_of(expert)))
            start += count
        return ops.take_rows(ops.concat_rows(outputs), np.argsort(order).tolist())

    def _run_one(self, expert: int, rows: V, gate_up: Callable[[V], V], down: Callable[[V], V]) -> V:
        both = gate_up(rows)
        if self._gate_up_biases:
            both = self._gate_up_biases[expert](both)
        clamp = self._mixture.clamp
        gated = self._ops.clamped_gate(both, clamp) if clamp else self._ops.gate(both, self._mixture.gelu)
        y = down(gated)
        return self._down_biases[expert](y) if self._down_biases else y
