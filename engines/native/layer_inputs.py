"""Gemma 4's per-layer inputs: each layer gets a small embedding of the token, beside the hidden states."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from engines.backends.ops import Linear, Ops, Value
from engines.conversion.weight import Weight
from engines.native.forward_pass import ForwardPass
from engines.native.loader import Norm, PartLoader
from engines.native.parts import Parts

TABLE = "layer_embedding.0"  # a token reads one row of it


@dataclass(frozen=True, slots=True)
class LayerInputs:
    """Makes all the layers' inputs, side by side. It is part of the head."""

    spec: "LayerInputSpec"
    embed: Callable[[Sequence[int]], Value]
    project: Linear[Value]
    norm: Norm

    def __call__(self, tokens: Sequence[int], embedded: Value, ops: Ops[Value]) -> Value:
        projected = self.norm(ops.scale(self.project(embedded), self.spec.width**-0.5))
        return ops.scale(ops.add(projected, self.embed(tokens)), 2**-0.5)


@dataclass(frozen=True, slots=True)
class LayerInputBlock:
    """A layer's third block, which gates its own input by the hidden states."""

    own_columns: Callable[[Value], Value]
    gate: Linear[Value]
    project: Linear[Value]
    norm: Norm

    def __call__(self, h: Value, forward: ForwardPass) -> Value:
        assert forward.layer_inputs is not None
        ops = forward.ops
        both = ops.concat_columns([self.gate(h), self.own_columns(forward.layer_inputs)])
        return ops.add(self.norm(self.project(ops.gate(both, True))), h)


@dataclass(frozen=True, slots=True, kw_only=True)
class CarriedInputs:
    """Between stages, a row is its hidden state and then the inputs of the layers that are still to come."""

    arriving_width: int
    hidden: Callable[[Value], Value]
    arrived: Callable[[Value], Value]  # all the layers' inputs, with filler for those that have run
    leaving: Callable[[Value], Value] | None  # picks from those. None in the last stage.


@dataclass(frozen=True)
class LayerInputSpec:
    width: int  # the model's
    layers: int
    each: int  # the width of one layer's input
    vocab_size: int

    @property
    def activations(self) -> int:
        return 3 * self.layers * self.each

    def head_weights(self, decoder: Parts) -> dict[str, Weight]:
        total = self.layers * self.each
        tables = decoder.for_vocabulary()
        return {
            TABLE: tables.matrix([[tables.source("embed_tokens_per_layer.weight", self.vocab_size, total)]]),
            "layer_input_norm": decoder.vector(("per_layer_projection_norm.weight", self.each)),
            **tables.linear("layer_projection", [("per_layer_model_projection", total)], self.width),
        }

    def layer_weights(self, layer: Parts) -> dict[str, Weight]:
        return {
            "input_norm": layer.vector(("post_per_layer_input_norm.weight", self.width)),
            **layer.linear("input_gate", [("per_layer_input_gate", self.each)], self.width),
            **layer.linear("input_out", [("per_layer_projection", self.width)], self.each),
        }

    def load_head(self, loader: PartLoader, exact: bool) -> LayerInputs:
        embed = loader.ops.embedding(loader.matrix(TABLE), self.each**0.5, exact)
        norm = loader.head_norms("layer_input_norm", [self.layers])
        return LayerInputs(self, embed, loader.linear("layer_projection"), norm)

    def carried(self, layers: range, ops: Ops[Value]) -> CarriedInputs:
        total = self.layers * self.each
        before = layers.start * self.each
        after = layers.stop * self.each
        return CarriedInputs(
            arriving_width=self.width + total - before,
            hidden=ops.columns(np.arange(self.width)),
            arrived=ops.columns(self.width + np.maximum(np.arange(total) - before, 0)),
            leaving=ops.columns(np.arange(after, total)) if after < total else None,
        )

    def load_layer(self, loader: PartLoader, index: int) -> LayerInputBlock:
        own = loader.ops.columns(index * self.each + np.arange(self.each))
        return LayerInputBlock(
            own, loader.linear("input_gate"), loader.linear("input_out"), loader.norm("input_norm")
        )
