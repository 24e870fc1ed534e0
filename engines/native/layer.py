"""One layer: a mixer and an MLP, with their norms and residuals."""

from dataclasses import dataclass

from engines.adapters.sites import LayerSites
from engines.backends.ops import Value
from engines.native.blocks import Block, Mixer, MixerSpec, MlpSpec
from engines.native.forward_pass import ForwardPass
from engines.native.loader import Norm, PartLoader, PartWeights
from engines.native.parts import Parts


@dataclass(frozen=True, slots=True, kw_only=True)
class DecoderLayer:
    mixer_norm: Norm
    mixer: Mixer
    mixer_post_norm: Norm | None
    mlp_norm: Norm
    mlp: Block
    mlp_post_norm: Norm | None
    residual_scale: float
    is_last: bool  # of the model

    def __call__(self, h: Value, state: Value, forward: ForwardPass) -> Value:
        mixed = self.mixer(self.mixer_norm(h), state, forward)
        kept = forward.keep_logit_rows() if self.is_last else None
        if kept is not None:  # the other rows have left their state, and nothing reads more of them
            h = forward.ops.take_rows(h, kept)
            if not kept:
                return h
            mixed = forward.ops.take_rows(mixed, kept)
        h = self._residual(h, self.mixer.output, mixed, self.mixer_post_norm, forward)
        return self._residual(h, self.mlp, self.mlp_norm(h), self.mlp_post_norm, forward)

    def _residual(self, h: Value, block: Block, x: Value, norm: Norm | None, forward: ForwardPass) -> Value:
        """Returns h + scale * norm(block(x))."""
        if norm is None and self.residual_scale == 1:
            return block(x, forward, h)
        y = block(x, forward)
        if norm:
            y = norm(y)
        if self.residual_scale != 1:
            y = forward.ops.scale(y, self.residual_scale)
        return forward.ops.add(y, h)


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    width: int
    mixer: MixerSpec
    mlp: MlpSpec
    post_norms: bool  # a norm follows each block too
    residual_scale: float
    is_last: bool

    def lora_sites(self) -> LayerSites:
        return {**self.mixer.lora_sites(), **self.mlp.lora_sites()}

    def weights(self, layer: Parts) -> PartWeights:
        norms = {"attention_norm": "input", "mlp_norm": "post_attention"}
        if self.post_norms:
            norms |= {
                "attention_out_norm": "post_attention",
                "mlp_norm": "pre_feedforward",
                "mlp_out_norm": "post_feedforward",
            }
        weights = {key: layer.vector((f"{name}_layernorm.weight", self.width)) for key, name in norms.items()}
        return {**weights, **self.mixer.weights(layer), **self.mlp.weights(layer)}

    def load(self, loader: PartLoader) -> DecoderLayer:
        return DecoderLayer(
            mixer_norm=loader.norm("attention_norm"),
            mixer=self.mixer.load(loader),
            mixer_post_norm=loader.norm("attention_out_norm") if self.post_norms else None,
            mlp_norm=loader.norm("mlp_norm"),
            mlp=self.mlp.load(loader),
            mlp_post_norm=loader.norm("mlp_out_norm") if self.post_norms else None,
            residual_scale=self.residual_scale,
            is_last=self.is_last,
        )
