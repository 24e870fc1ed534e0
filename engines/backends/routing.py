"""Runs a mixture's experts one at a time, over any backend's operations."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from engines.backends.ops import Ops, V


def run_by_expert(
    ops: Ops[V], x: V, choices: NDArray[np.integer], matrices_of: Callable[[int], Sequence[Callable[[V], V]]]
) -> V:
    """Runs each chosen expert on the rows that chose it, and returns the outputs as `Ops.mix` takes them.

    `matrices_of` gives an expert's `gate_up` and `down`. They are let go of before the next are asked for.
    """

    def run(expert: int, rows: V) -> V:
        gate_up, down = matrices_of(expert)
        return down(ops.gate(gate_up(rows), False))

    flat = choices.ravel()
    order = np.argsort(flat, kind="stable")
    grouped = ops.take_rows(x, (order // choices.shape[1]).tolist())
    outputs = []
    start = 0
    for expert, count in enumerate(np.bincount(flat).tolist()):
        if count:
            outputs.append(run(expert, ops.take_rows(grouped, range(start, start + count))))
        start += count
    return ops.take_rows(ops.concat_rows(outputs), np.argsort(order).tolist())
