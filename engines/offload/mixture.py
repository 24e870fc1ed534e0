"""The native decoder's mixture of experts, behind a cache. It gives the bits of `Ops.experts`."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from engines.backends.ops import NO_VECTORS, ExpertVectors, Mixture, Ops, Value
from engines.backends.routing import ExpertRunner
from engines.backends.sizes import reads_in_place
from engines.formats.matrix import Matrix
from engines.offload.cache import ExpertCache
from engines.offload.expert import stored_experts

PREFETCHED_SHARE = 0.75  # of a row's choices. The last ones are close calls, and often predicted wrong.


class CachedMixture:
    """One layer's experts. `mapped` says that their stacks are views of a mapped file."""

    def __init__(
        self,
        cache: ExpertCache,
        ops: Ops[Value],
        mixture: Mixture,
        *,
        router: Callable[[Value], Value],
        gate_up: Matrix,
        down: Matrix,
        mapped: bool,
        vectors: ExpertVectors = NO_VECTORS,
    ) -> None:
        self._cache = cache
        self._ops = ops
        self._mixture = mixture
        self._router = router
        self._vectors = vectors
        self._runner = ExpertRunner(ops, mixture, vectors)
        self._surest = replace(mixture, chosen=max(1, round(PREFETCHED_SHARE * mixture.chosen)))
        self.following: CachedMixture | None = None  # the shard's next mixture, whose experts this prefetches
        gate_ups = gate_up.unstack(mixture.experts, 2 * mixture.mlp_width)
        downs = down.unstack(mixture.experts, gate_up.inputs)
        self._experts = stored_experts(list(zip(gate_ups, downs, strict=True)), mapped, ops)
        self._layer = cache.add_layer(self._experts)
        # The C core reads only the chosen experts of a stack, so the others need not be in memory.
        self._fused = ops.experts(mixture, gate_up, down, vectors) if reads_in_place(ops.backend) else None

    def __call__(self, x: Value, logits: Value) -> Value:
        choices, weights = self._ops.route(self._mixture, logits, self._vectors)
        self._cache.begin(self._layer, choices)
        if self.following and self._cache.prefetching:
            self.following._prefetch(x)
        if self._fused and self._cache.take_all():
            return self._fused(x, logits)
        outputs = self._runner.run(x, choices, functools.partial(self._cache.take, self._layer))
        return self._ops.mix(outputs, weights)

    def _prefetch(self, earlier: Value) -> None:
        """Asks the router one layer early, which works because a layer changes the hidden states little."""
        choices, _ = self._ops.route(self._surest, self._router(self._ops.to_f32(earlier)), self._vectors)
        votes = np.bincount(choices.ravel())
        likeliest_first = np.argsort(-votes, kind="stable")[: np.count_nonzero(votes)]
        self._cache.prefetch(self._layer, likeliest_first.tolist())
