"""The two kinds of MLP: a gated one, and a mixture of gated experts."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from engines.adapters.sites import LayerSites, Site
from engines.backends.ops import Linear, Mixture, Value
from engines.backends.sizes import CORE, scratch_bytes
from engines.native.blocks import Block
from engines.native.forward_pass import ForwardPass, Projection
from engines.native.loader import PartLoader, PartWeights
from engines.offload.mixture import CachedMixture
from engines.offload.sizes import ExpertBytes


@dataclass(frozen=True, slots=True)
class GatedMlp:
    gate_up: Projection
    down: Projection
    gelu: bool

    def __call__(self, x: Value, forward: ForwardPass, add: Value | None = None) -> Value:
        gated = forward.ops.gate(self.gate_up(x, forward), self.gelu)
        return self.down(gated, forward, add)


@dataclass(frozen=True)
class GatedMlpSpec:
    width: int
    mlp_width: int
    gelu: bool

    @property
    def activations(self) -> int:
        return 3 * self.mlp_width

    def expert_bytes(self, weights: PartWeights, backend: str) -> ExpertBytes:
        return ExpertBytes()

    def lora_sites(self) -> LayerSites:
        half = self.mlp_width

        def within_gate_up(first: int, outputs: int) -> Site:
            return Site("gate_up", first=first, outputs=outputs, inputs=self.width, width=2 * half)

        return {
            "mlp.gate_proj": within_gate_up(0, half),
            "mlp.up_proj": within_gate_up(half, half),
            "mlp.gate_up_proj": within_gate_up(0, 2 * half),
            "mlp.down_proj": Site("down", first=0, outputs=self.width, inputs=half, width=self.width),
        }

    def load(self, loader: PartLoader) -> GatedMlp:
        return GatedMlp(loader.projection("gate_up"), loader.projection("down"), self.gelu)


@dataclass(frozen=True, slots=True)
class MixtureMlp:
    router: Linear[Value]
    experts: Callable[[Value, Value], Value]

    def __call__(self, x: Value, forward: ForwardPass, add: Value | None = None) -> Value:
        logits = self.router(forward.ops.to_f32(x))
        y = self.experts(x, logits)
        return y if add is None else forward.ops.add(y, add)


@dataclass(frozen=True)
class MixtureSpec:
    width: int
    mixture: Mixture

    @property
    def activations(self) -> int:
        return self.mixture.chosen * (2 * self.width + 3 * self.mixture.mlp_width)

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
        return {}

    def load(self, loader: PartLoader) -> MixtureMlp:
        router = loader.linear("router")
        return MixtureMlp(router, loader.experts(self.mixture, router))


def chain_prefetching(mlps: Iterable[Block]) -> None:
    """Has each of a shard's offloaded mixtures prefetch the experts of the next."""
    experts = [mlp.experts for mlp in mlps if isinstance(mlp, MixtureMlp)]
    cached = [each for each in experts if isinstance(each, CachedMixture)]
    for mixture, following in itertools.pairwise(cached):
        mixture.following = following
