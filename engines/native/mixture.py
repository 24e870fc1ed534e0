"""A mixture of gated experts, in place of an MLP."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from engines.adapters.sites import LayerSites
from engines.backends.ops import NO_VECTORS, ExpertVectors, Mixture, Value
from engines.backends.sizes import CORE, scratch_bytes
from engines.native.blocks import Block
from engines.native.expert_layouts import expert_stacks
from engines.native.forward_pass import ForwardPass
from engines.native.loader import Experts, PartLoader, PartWeights, WholeExperts
from engines.native.mlp import GatedMlp, GatedMlpSpec
from engines.native.parts import Parts
from engines.offload.mixture import CachedMixture
from engines.offload.on_host import HostMixture
from engines.offload.sizes import ExpertBytes
from engines.precision import Precision


@dataclass(frozen=True, slots=True)
class RoutedMlp:
    router: Callable[[Value], Value]
    experts: Experts


@dataclass(frozen=True, slots=True)
class MixtureMlp(RoutedMlp):
    shared: GatedMlp | None
    shared_gate: Callable[[Value], Value] | None

    def __call__(self, x: Value, forward: ForwardPass, add: Value | None = None) -> Value:
        ops = forward.ops
        exact = ops.to_f32(x)
        y = self.experts(x, self.router(exact), forward)
        if self.shared and self.shared_gate:
            y = ops.add(y, ops.sigmoid_gate(self.shared(x, forward), self.shared_gate(exact)))
        elif self.shared:
            y = self.shared(x, forward, y)
        return y if add is None else ops.add(y, add)


@dataclass(frozen=True)
class MixtureSpec:
    width: int
    mixture: Mixture
    biased: bool = False  # the router and the experts have biases
    scale: float = 1  # of the routed experts' weights
    shared: GatedMlpSpec | None = None  # the experts that every row goes through
    gates_shared: bool = False  # each row weighs them by the sigmoid of one more logit

    @property
    def activations(self) -> int:
        routed = self.mixture.chosen * (2 * self.width + 3 * self.mixture.mlp_width)
        return routed + (self.shared.activations if self.shared else 0)

    def expert_bytes(self, weights: PartWeights, backend: str) -> ExpertBytes:
        count = self.mixture.experts
        stacks = [weights["gate_up.0"], weights["down.0"]]
        # The C core reads a matrix in place, so its size there is the stored size.
        scratch = max(
            scratch_bytes(stack.size(CORE) // count, stack.outputs * stack.inputs // count, backend)
            for stack in stacks
        )
        each = sum(stack.size(backend) for stack in stacks) // count
        return ExpertBytes(each=each, count=count, chosen=self.mixture.chosen, scratch=scratch)

    def lora_sites(self) -> LayerSites:
        return self.shared.lora_sites() if self.shared else {}

    def weights(self, layer: Parts) -> PartWeights:
        parts = layer.under(
            "mlp" if layer.has("mlp.gate.weight") or layer.has("mlp.router.weight") else "block_sparse_moe"
        )
        router = next((name for name in ("router.layer", "router") if parts.has(f"{name}.weight")), "gate")
        # A router is small, and a rounding error in it changes which experts run.
        exact = parts.at(Precision.F32)
        weights = exact.linear("router", [(router, self.mixture.experts)], self.width, self.biased)
        if self.mixture.sigmoid:
            weights["choice_bias"] = parts.vector(("gate.e_score_correction_bias", self.mixture.experts))
        if self.shared:
            weights |= self.shared.weights(layer)
        if self.gates_shared:
            weights |= exact.linear("shared_gate", [("shared_expert_gate", 1)], self.width)
        return weights | expert_stacks(parts, self.mixture, self.width)

    def load(self, loader: PartLoader) -> MixtureMlp:
        router = loader.linear("router")
        experts = loader.experts(self.mixture, router, self._vectors(loader))
        shared = self.shared.load(loader) if self.shared else None
        return MixtureMlp(
            router, experts, shared, loader.linear("shared_gate") if self.gates_shared else None
        )

    def _vectors(self, loader: PartLoader) -> ExpertVectors:
        if self.mixture.sigmoid:
            scales = np.full(self.mixture.experts, self.scale, np.float32)
            return ExpertVectors(choice_bias=loader.floats("choice_bias"), scales=scales)
        if not self.biased:
            return NO_VECTORS
        names = ["gate_up"] if "expert_gate_up_bias" in loader.weights else ["gate", "up"]
        gate_up_bias = np.concatenate([loader.floats(f"expert_{name}_bias") for name in names], axis=1)
        return ExpertVectors(gate_up_bias=gate_up_bias, down_bias=loader.floats("expert_down_bias"))


def chain_prefetching(mlps: Iterable[Block]) -> None:
    """Has each of a shard's offloaded mixtures prefetch the experts of the next."""
    routed = [mlp.experts for mlp in mlps if isinstance(mlp, RoutedMlp)]
    experts = [each.run for each in routed if isinstance(each, WholeExperts)]
    experts = [each.cached if isinstance(each, HostMixture) else each for each in experts]
    cached = [each for each in experts if isinstance(each, CachedMixture)]
    for mixture, following in itertools.pairwise(cached):
        mixture.following = following
