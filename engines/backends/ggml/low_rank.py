"""LoRA. Each adapter in a batch is applied to all of its rows, with a share of 0 in those that don't use it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from engines.backends.ggml.device import GgmlDevice, Resident, TensorType
from engines.backends.ggml.graph import Columns, Graph
from engines.backends.ggml.library import F32, shape
from engines.backends.ggml.tape import GgmlValue, Tape, bound, resident_value
from engines.backends.ggml.weights import KINDS
from engines.backends.low_rank import LowRank, RowShares, Term, Update, check_shares, lora_dtype
from engines.precision import Precision


def low_ranks(device: GgmlDevice, updates: Sequence[Update], exact: bool) -> list[LowRank[GgmlValue]]:
    """Loads them into one buffer. An update's tensors are its scales, its stacked `a`, and each patch's `b`."""
    if not updates:
        return []
    kind = KINDS[Precision.F32 if exact else Precision.BF16]
    arrays: list[tuple[TensorType, NDArray[Any]]] = []
    for update in updates:
        arrays.append((TensorType(F32, (len(update.scales),)), np.array(update.scales, np.float32)))
        down = torch.cat([patch.a.to(lora_dtype(exact)) for patch in update.patches])
        for matrix in (down, *(patch.b.to(lora_dtype(exact)) for patch in update.patches)):
            arrays.append((TensorType(kind, matrix.shape[::-1]), matrix.flatten().view(torch.uint8).numpy()))
    allocation = device.load(arrays)
    tensors = iter(allocation.resident.tensors)
    loaded = []
    for update in updates:
        value = resident_value(allocation)
        value.ref = Resident(tuple(next(tensors) for _ in range(2 + len(update.patches))))
        loaded.append(update.loaded_as(value))
    return loaded


def row_shares(tape: Tape, shares: Mapping[int, float], total: int) -> RowShares[GgmlValue]:
    check_shares(shares, total)
    column = np.zeros((total, 1), np.float32)
    column[list(shares), 0] = list(shares.values())
    return RowShares(total, (tape.input(column),))


def add_low_ranks(tape: Tape, x: GgmlValue, y: GgmlValue, terms: Sequence[Term[GgmlValue]]) -> GgmlValue:
    for update, shares in terms:
        step = (bound(_emit, update.firsts), update.arrays[0].ref, shares.arrays[0].ref, x.ref, y.ref)
        y = tape.record(y.rows, step)
    return y


def _emit(
    firsts: tuple[int, ...], graph: Graph, update: Columns, shares: Columns, x: Columns, y: Columns
) -> Columns:
    scales, down, *ups = update
    low = graph.mul(graph.mul(graph.matmul(down, graph.whole(x)), shares[0]), scales)
    start = 0
    for first, up in zip(firsts, ups, strict=True):
        rank, outputs, _, _ = shape(up)
        change = graph.matmul(up, graph.contiguous(graph.slice(low, 0, start, rank)))
        changed = graph.add(change, graph.columns(y, first, first + outputs))
        y = [*graph.between(y, 0, first), changed, *graph.between(y, first + outputs)]
        start += rank
    return y
