"""Gemma 4's mixture: a gated MLP and routed experts side by side, each between norms of its own."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from engines.adapters.sites import LayerSites
from engines.backends.ops import ExpertVectors, Value
from engines.native.expert_layouts import expert_stacks
from engines.native.forward_pass import ForwardPass
from engines.native.loader import Norm, PartLoader, PartWeights
from engines.native.mixture import MixtureSpec, RoutedMlp
from engines.native.mlp import GatedMlp, GatedMlpSpec
from engines.native.parts import Parts
from engines.offload.sizes import ExpertBytes
from engines.precision import Precision


@dataclass(frozen=True, slots=True, kw_only=True)
class ParallelMlp(RoutedMlp):
    """Unlike other MLPs, it takes the hidden states before any norm."""

    dense_norm: Norm
    dense: GatedMlp
    dense_post_norm: Norm
    experts_norm: Norm
    experts_post_norm: Norm

    def __call__(self, h: Value, forward: ForwardPass, add: Value | None = None) -> Value:
        ops = forward.ops
        dense = self.dense(self.dense_norm(h), forward)
        routed = self.experts(self.experts_norm(h), self.router(ops.to_f32(h)), forward)
        y = ops.add(self.dense_post_norm(dense), self.experts_post_norm(routed))
        return y if add is None else ops.add(y, add)


@dataclass(frozen=True)
class ParallelMlpSpec:
    dense: GatedMlpSpec
    routed: MixtureSpec

    @property
    def activations(self) -> int:
        return self.dense.activations + self.routed.activations

    def expert_bytes(self, weights: PartWeights, backend: str) -> ExpertBytes:
        return self.routed.expert_bytes(weights, backend)

    def lora_sites(self) -> LayerSites:
        return self.dense.lora_sites()

    def weights(self, layer: Parts) -> PartWeights:
        width = self.dense.width
        mixture = self.routed.mixture
        vectors = {
            "dense_out_norm": ("post_feedforward_layernorm_1.weight", width),
            "experts_norm": ("pre_feedforward_layernorm_2.weight", width),
            "experts_out_norm": ("post_feedforward_layernorm_2.weight", width),
            "router_norm": ("router.scale", width),
            "expert_scales": ("router.per_expert_scale", mixture.experts),
        }
        return {
            **{name: layer.vector(tensor) for name, tensor in vectors.items()},
            **layer.at(Precision.F32).linear("router", [("router.proj", mixture.experts)], width),
            **self.dense.weights(layer),
            **expert_stacks(layer, mixture, width),
        }

    def load(self, loader: PartLoader) -> ParallelMlp:
        router = self._load_router(loader)
        vectors = ExpertVectors(scales=loader.floats("expert_scales"))
        return ParallelMlp(
            router=router,
            experts=loader.experts(self.routed.mixture, router, vectors),
            dense_norm=loader.norm("mlp_norm"),
            dense=self.dense.load(loader),
            dense_post_norm=loader.norm("dense_out_norm"),
            experts_norm=loader.norm("experts_norm"),
            experts_post_norm=loader.norm("experts_out_norm"),
        )

    def _load_router(self, loader: PartLoader) -> Callable[[Value], Value]:
        weight = loader.floats("router_norm") * np.float32(self.dense.width**-0.5)
        norm = loader.ops.rms_norm(weight, loader.norm_epsilon)
        linear = loader.linear("router")
        return lambda h: linear(norm(h))
