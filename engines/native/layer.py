"""One layer: a mixer and an MLP, with their norms and residuals."""

from collections.abc import Callable
from dataclasses import dataclass

from engines.adapters.sites import LayerSites
from engines.backends.ops import Ops, Value
from engines.batch import Batch
from engines.interface import layer_index
from engines.native.blocks import Block, Mixer, MixerSpec, MlpSpec
from engines.native.forward_pass import ForwardPass
from engines.native.layer_inputs import LayerInputBlock, LayerInputSpec
from engines.native.loader import Norm, PartLoader, PartWeights
from engines.native.parallel_mlp import ParallelMlpSpec
from engines.native.parts import Parts


@dataclass(frozen=True, slots=True, kw_only=True)
class DecoderLayer:
    mixer_norm: Norm
    mixer: Mixer
    prepare: Callable[[Ops[Value], Batch], object]  # the mixer gets its result from `ForwardPass.once`
    mixer_post_norm: Norm | None
    mlp_norm: Norm | None
    mlp: Block
    mlp_post_norm: Norm | None
    residual_scale: float
    input_block: LayerInputBlock | None
    output_scale: float
    writes_last: bool

    def __call__(self, h: Value, state: Value, forward: ForwardPass) -> Value:
        mixed = self.mixer(self.mixer_norm(h), state, forward)
        kept = forward.keep_logit_rows() if self.writes_last else None
        if kept is not None:  # the other rows have left their state, and nothing reads more of them
            h = forward.ops.take_rows(h, kept)
            if not kept:
                return h
            mixed = forward.ops.take_rows(mixed, kept)
        h = self._residual(h, self.mixer.output, mixed, self.mixer_post_norm, forward)
        h = self._residual(h, self.mlp, self.mlp_norm(h) if self.mlp_norm else h, self.mlp_post_norm, forward)
        if self.input_block:
            h = self.input_block(h, forward)
        return h if self.output_scale == 1 else forward.ops.scale(h, self.output_scale)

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
    scales_output: bool  # by a weight of its own
    inputs: LayerInputSpec | None
    state_owner: int  # the layer whose state its mixer reads, which is usually this one
    writes_last: bool  # no later layer writes any state, so only the logit rows go on from its mixer

    @property
    def activations(self) -> int:
        """How many values it holds for each row while it runs."""
        inputs = self.inputs.activations if self.inputs else 0
        return 4 * self.width + self.mixer.activations + self.mlp.activations + inputs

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
        if self.scales_output:
            weights["output_scale"] = layer.vector(("layer_scalar", 1))
        if self.inputs:
            weights |= self.inputs.layer_weights(layer)
        return {**weights, **self.mixer.weights(layer), **self.mlp.weights(layer)}

    def load(self, loader: PartLoader) -> DecoderLayer:
        return DecoderLayer(
            mixer_norm=loader.norm("attention_norm"),
            mixer=self.mixer.load(loader),
            prepare=self.mixer.prepare,
            mixer_post_norm=loader.norm("attention_out_norm") if self.post_norms else None,
            mlp_norm=None if isinstance(self.mlp, ParallelMlpSpec) else loader.norm("mlp_norm"),
            mlp=self.mlp.load(loader),
            mlp_post_norm=loader.norm("mlp_out_norm") if self.post_norms else None,
            residual_scale=self.residual_scale,
            input_block=self.inputs.load_layer(loader, layer_index(loader.name)) if self.inputs else None,
            output_scale=loader.floats("output_scale").item() if self.scales_output else 1,
            writes_last=self.writes_last,
        )
