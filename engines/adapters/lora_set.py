"""The adapters that a shard holds, and their use in one batch. They are never merged into the base."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from engines.adapters.peft import Shape
from engines.adapters.sites import LayerSites, locate
from engines.backends.low_rank import LowRank, Patch, RowShares, Update
from engines.backends.ops import Ops, Value
from engines.batch import Mix

Target = tuple[int, str]  # a layer, and one of its projections
LoraUpdates = dict[Target, LowRank[Value]]  # all of one adapter's in a shard


class LoraSet:
    """The adapters of one shard. It is used only on the device's thread."""

    def __init__(
        self,
        sites: Sequence[LayerSites],
        layer_ops: Mapping[int, Ops[Value]],
        exact: bool,
        own_outputs: Mapping[Target, NDArray[np.integer]] | None = None,
    ) -> None:
        """`own_outputs` lists those that a member of a group computes of each projection, in ascending order."""
        self._own_outputs = own_outputs or {}
        self._sites = sites
        self._layer_ops = layer_ops
        self._exact = exact
        self._adapters: dict[str, LoraUpdates] = {}

    def prepare(self, parts: Iterable[tuple[int, Mapping[str, Tensor]]]) -> LoraUpdates:
        """Loads an adapter's layers, as `Peft.part` gives them, onto the device. This is the slow step."""
        by_ops: dict[Ops[Value], dict[Target, Update]] = defaultdict(dict)
        for layer, part in parts:
            patches = defaultdict(list)
            for name, site in locate(self._sites, layer, _shapes(part)).items():
                patch = Patch(site.first, part[f"{name}.a"], part[f"{name}.b"], part[f"{name}.scale"].item())
                patches[site.projection, site.width].append(patch)
            for (projection, width), own in patches.items():
                outputs = self._own_outputs.get((layer, projection))
                update = Update(width, own) if outputs is None else _cut_update(own, outputs)
                if update:
                    by_ops[self._layer_ops[layer]][layer, projection] = update
        loaded: LoraUpdates = {}
        for ops, updates in by_ops.items():
            loaded.update(zip(updates, ops.low_ranks([*updates.values()], self._exact), strict=True))
        return loaded

    def hold(self, key: str, updates: LoraUpdates) -> None:
        self._adapters[key] = updates

    def drop(self, key: str) -> None:
        self._adapters.pop(key, None)

    def for_rows(self, runs: Iterable[tuple[Mix, int]], ops: Ops[Value]) -> "LoraBatch | None":
        """Prepares for rows that have those mixes, so many of each in turn. None if no row has an adapter.

        The result serves the layers that run on `ops`.
        """
        shares: dict[str, dict[int, float]] = {}
        total = 0
        for mix, count in runs:
            for share in mix:
                rows = shares.setdefault(share.adapter, {})
                for row in range(total, total + count):
                    rows[row] = rows.get(row, 0) + share.weight
            total += count
        used = []
        for key in sorted(shares):  # so that the order of a row's sum doesn't depend on the other rows
            updates = self._adapters.get(key)
            if updates is None:
                raise ValueError(f"this shard does not hold the adapter {key}")
            if shares[key]:
                used.append((updates, ops.row_shares(shares[key], total)))
        return LoraBatch(ops, used) if used else None


class LoraBatch:
    """The adapters that one batch uses, each with its rows."""

    def __init__(self, ops: Ops[Value], used: list[tuple[LoraUpdates, RowShares[Value]]]) -> None:
        self._ops = ops
        self._used = used

    def apply(self, target: Target, x: Value, y: Value) -> Value:
        """Adds each row's adapters to `y`, the projection's output for `x`. `y` is used up."""
        terms = [(updates[target], shares) for updates, shares in self._used if target in updates]
        return self._ops.add_low_ranks(x, y, terms) if terms else y


def _cut_update(patches: Sequence[Patch], outputs: NDArray[np.integer]) -> Update | None:
    """Returns the update to only those outputs, or None if the patches reach none of them."""
    kept = []
    for patch in patches:
        start, stop = np.searchsorted(outputs, [patch.first, patch.first + len(patch.b)]).tolist()
        if start < stop:
            rows = (outputs[start:stop] - patch.first).tolist()
            kept.append(Patch(start, patch.a, patch.b[rows], patch.scale))
    return Update(len(outputs), kept) if kept else None


def _shapes(part: Mapping[str, Tensor]) -> dict[str, Shape]:
    shapes = {}
    for module in sorted({name.rpartition(".")[0] for name in part}):
        rank, inputs = part[f"{module}.a"].shape
        shapes[module] = Shape(rank, len(part[f"{module}.b"]), inputs)
    return shapes
