"""Puts a stored part's weights on a device, each as the function that applies it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from engines.backends.ops import ExpertVectors, Floats, Linear, Mixture, Ops, Value
from engines.conversion.weight import Weight
from engines.formats.matrix import Matrix
from engines.interface import LAID_OUT, MappedPart, Part, layer_index
from engines.native.forward_pass import ForwardPass, Projection
from engines.offload.cache import ExpertCache
from engines.offload.mixture import CachedMixture
from engines.offload.on_host import HostMixture, router_for_host

PartWeights = Mapping[str, Weight]  # describes each of a part's tensors
Norm = Callable[[Value], Value]
Experts = Callable[[Value, Value, ForwardPass], Value]  # takes the rows and the router's logits

EXPERT_STACKS = ("gate_up.0", "down.0")


@dataclass(frozen=True, slots=True)
class WholeExperts:
    """All of a mixture's experts, on one node."""

    run: Callable[[Value, Value], Value]

    def __call__(self, x: Value, logits: Value, forward: ForwardPass) -> Value:
        return self.run(x, logits)


@dataclass(frozen=True, kw_only=True)
class PartLoader:
    name: str
    part: Part
    weights: PartWeights
    ops: Ops[Value]
    norm_epsilon: float
    norm_offset: float
    expert_cache: ExpertCache | None
    host_ops: Ops[Value] | None = None  # that run the cache's experts, in place of `ops`

    def floats(self, name: str) -> Floats:
        values: Floats = self.part[name].numpy()
        return values

    def norm(self, name: str) -> Norm:
        return self.ops.rms_norm(self._norm_weight(name), self.norm_epsilon)

    def head_norms(self, name: str, counts: Sequence[int], unweighted: int = 0) -> Norm:
        """Loads a stored weight for each count, as the norm of that many heads. `unweighted` more heads follow."""
        weights = self._norm_weight(name).reshape(len(counts), -1).repeat(counts, axis=0)
        ones = np.ones((unweighted, weights.shape[1]), np.float32)
        return self.ops.head_norms(np.concatenate([weights, ones]), self.norm_epsilon)

    def matrix(self, key: str) -> Matrix:
        weight = self.weights[key]
        assert weight.form is not None
        return Matrix(
            weight.form, weight.outputs, weight.inputs, self.part[key], self.part.get(key + LAID_OUT)
        )

    def linear(self, name: str) -> Linear[Value]:
        """Loads a matrix with its bias. Where a GGUF mixes types in one, it is stored in pieces."""
        ops = self.ops
        pieces = [ops.linear(self.matrix(key)) for key in self.weights if key.startswith(f"{name}.")]
        bias = ops.bias(self.floats(f"{name}_bias")) if f"{name}_bias" in self.weights else None
        if bias is None and len(pieces) == 1:
            return pieces[0]

        def linear(x: Value, add: Value | None = None) -> Value:
            y = ops.concat_columns([piece(x) for piece in pieces]) if len(pieces) > 1 else pieces[0](x)
            if bias:
                y = bias(y)
            return y if add is None else ops.add(y, add)

        return linear

    def projection(self, name: str) -> Projection:
        return Projection(self.linear(name), (layer_index(self.name), name))

    def experts(self, mixture: Mixture, router: Callable[[Value], Value], vectors: ExpertVectors) -> Experts:
        gate_up, down = map(self.matrix, EXPERT_STACKS)
        if self.expert_cache is None:
            return WholeExperts(self.ops.experts(mixture, gate_up, down, vectors))
        host = self.host_ops
        cached = CachedMixture(
            self.expert_cache,
            host or self.ops,
            mixture,
            router=router_for_host(router, self.ops, host) if host else router,
            gate_up=gate_up,
            down=down,
            mapped=isinstance(self.part, MappedPart),
            vectors=vectors,
        )
        return WholeExperts(HostMixture(self.ops, host, cached) if host else cached)

    def _norm_weight(self, name: str) -> Floats:
        return self.floats(name) + np.float32(self.norm_offset)
