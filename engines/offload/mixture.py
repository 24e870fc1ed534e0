"""The native decoder's mixture of experts, behind a cache. It gives the bits of `Ops.experts`."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from engines.backends.ops import Linear, Mixture, Ops
from engines.backends.torch.ops import by_expert
from engines.formats.matrix import Matrix
from engines.offload.cache import ExpertCache
from engines.offload.expert import stored_experts

GUESSED_SHARE = 0.75  # of a row's choices. The last ones are close calls, and often guessed wrong.


class Mixtures:
    """Makes a shard's mixtures, in order."""

    def __init__(self, cache: ExpertCache, ops: Ops) -> None:
        self._cache = cache
        self._ops = ops
        self._last: CachedMixture | None = None

    def add(
        self, mapped: bool, mixture: Mixture, router: Linear, gate_up: Matrix, down: Matrix
    ) -> "CachedMixture":
        made = CachedMixture(self._cache, self._ops, mapped, mixture, router, (gate_up, down))
        if self._last:
            self._last.following = made
        self._last = made
        return made


class CachedMixture:
    def __init__(
        self,
        cache: ExpertCache,
        ops: Ops,
        mapped: bool,
        mixture: Mixture,
        router: Linear,
        stacks: tuple[Matrix, Matrix],
    ) -> None:
        self._cache = cache
        self._ops = ops
        self._mixture = mixture
        self._router = router
        self._surest = replace(mixture, chosen=max(1, round(GUESSED_SHARE * mixture.chosen)))
        self.following: CachedMixture | None = None
        gate_up, down = stacks
        firsts = gate_up.unstack(mixture.experts, 2 * mixture.mlp_width)
        seconds = down.unstack(mixture.experts, gate_up.inputs)
        self._experts = stored_experts(list(zip(firsts, seconds, strict=True)), mapped, ops)
        self._layer = cache.add_layer(self._experts)
        # The C core reads only the chosen experts of a stack, so the others need not be in memory.
        self._fused = ops.experts(mixture, gate_up, down) if ops.backend == "core" else None

    def __call__(self, x: Tensor, logits: Tensor) -> Tensor:
        choices, weights = self._ops.route(self._mixture, logits)
        self._cache.begin(self._layer, choices.cpu().numpy())
        if self.following and self._cache.guessing:
            self.following._prefetch(x)
        if self._fused and self._cache.take_all():
            return self._fused(x, logits)
        groups, back = by_expert(x, choices)
        outputs = [self._run(expert, rows) for expert, rows in groups.items()]
        return self._ops.mix(torch.cat(outputs)[back], weights)

    def _run(self, expert: int, rows: Tensor) -> Tensor:
        gate_up, down = self._cache.take(self._layer, expert)
        return down(self._ops.gate(gate_up(rows), False))

    def _prefetch(self, earlier: Tensor) -> None:
        """A layer changes the hidden states little, so the router can be asked one layer early."""
        choices, _ = self._ops.route(self._surest, self._router(earlier.float()))
        votes = np.bincount(choices.cpu().numpy().ravel())
        self._cache.prefetch(
            self._layer, np.argsort(-votes, kind="stable")[: np.count_nonzero(votes)].tolist()
        )
