"""The gated MLP."""

from dataclasses import dataclass

from engines.adapters.sites import LayerSites, Site
from engines.backends.ops import Value
from engines.native.forward_pass import ForwardPass, Projection
from engines.native.loader import PartLoader, PartWeights
from engines.native.parts import Parts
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
    bias: bool = False
    module: str = "mlp"  # in the checkpoint
    prefix: str = ""  # of its stored names, where experts have the plain ones

    @property
    def activations(self) -> int:
        return 3 * self.mlp_width

    def expert_bytes(self, weights: PartWeights, backend: str) -> ExpertBytes:
        return ExpertBytes()

    def lora_sites(self) -> LayerSites:
        half = self.mlp_width

        def within_gate_up(first: int, outputs: int) -> Site:
            return Site(
                f"{self.prefix}gate_up", first=first, outputs=outputs, inputs=self.width, width=2 * half
            )

        return {
            f"{self.module}.gate_proj": within_gate_up(0, half),
            f"{self.module}.up_proj": within_gate_up(half, half),
            f"{self.module}.gate_up_proj": within_gate_up(0, 2 * half),
            f"{self.module}.down_proj": Site(
                f"{self.prefix}down", first=0, outputs=self.width, inputs=half, width=self.width
            ),
        }

    def weights(self, layer: Parts) -> PartWeights:
        parts = layer.under(self.module)
        modules = [("gate_proj", self.mlp_width), ("up_proj", self.mlp_width)]
        if parts.has("gate_up_proj.weight"):
            modules = [("gate_up_proj", 2 * self.mlp_width)]
        weights = parts.linear(f"{self.prefix}gate_up", modules, self.width, self.bias)
        return weights | parts.linear(
            f"{self.prefix}down", [("down_proj", self.width)], self.mlp_width, self.bias
        )

    def load(self, loader: PartLoader) -> GatedMlp:
        return GatedMlp(
            loader.projection(f"{self.prefix}gate_up"), loader.projection(f"{self.prefix}down"), self.gelu
        )
