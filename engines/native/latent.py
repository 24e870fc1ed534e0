"""Multi-head latent attention, as in DeepSeek V3.

A position keeps one latent vector and one rotated key, which all heads share. No head's own key or value is
ever made: the matrix that would make its key is applied to its query instead, and the matrix that would
make its value is applied after mixing. What is left is attention with one KV head, whose keys are its values.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from engines.adapters.sites import LayerSites, Site
from engines.backends.ops import Attend, Heads, Ops, Rotary, Value
from engines.backends.sizes import (
    attention_scratch_bytes,
    head_linear_scratch_bytes,
    kv_token_bytes,
    q8_token_bytes,
)
from engines.batch import PAGE_TOKENS, Batch
from engines.conversion.views import head_slices
from engines.conversion.weight import Weight
from engines.kv_pools import KvPools, StateKind
from engines.native.blocks import MixerCost
from engines.native.forward_pass import ForwardPass, Projection
from engines.native.loader import Norm, PartLoader, PartWeights
from engines.native.parts import Parts

NORM_EPSILON = 1e-6  # of the two inner norms, whatever config.json gives the others

Step = Callable[[Value], Value]
Indices = NDArray[np.integer]


@dataclass(frozen=True, slots=True, kw_only=True)
class LatentAttention:
    spec: "LatentAttentionSpec"
    query_down: tuple[Projection, Norm] | None
    query_up: Projection
    kv_down: Projection
    latent_norm: Norm
    unrotated: Step  # the part of each query that RoPE leaves alone
    keys_up: Step
    arrange: Step  # makes each head [rotated, latent]: the queries, and then the key
    latents: Step  # the latent part of each mixed head
    values_up: Step
    output: Projection

    def __call__(self, x: Value, cache: Value, forward: ForwardPass) -> Value:
        rope, attend = forward.once(self.spec.prepare)
        kv = self.latent_norm(self.kv_down(x, forward))  # [rows, latent + rotated]
        if self.query_down:
            down, norm = self.query_down
            x = norm(down(x, forward))
        queries = self.query_up(x, forward)  # [rows, heads * (unrotated + rotated)]
        absorbed = self.keys_up(self.unrotated(queries))  # [rows, heads * latent]
        heads = self.arrange(forward.ops.concat_columns([queries, absorbed, kv]))
        return self.values_up(self.latents(attend(rope(heads), cache)))  # [rows, heads * value_dim]


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec:
    width: int
    queries: int  # heads
    query_rank: int  # 0 if queries are projected in one step
    latent: int
    unrotated: int  # dimensions of a query
    rotated: int
    value_dim: int
    scale: float
    rotary: Rotary
    interleaved: bool  # RoPE's pairs are neighbours, not half the rotated part apart

    @property
    def heads(self) -> Heads:
        dim = self.rotated + self.latent
        return Heads(self.queries, 1, dim, self.scale, keys_are_values=True, unread=self.rotated)

    @property
    def state_kind(self) -> StateKind:
        return StateKind.PAGED

    @property
    def activations(self) -> int:
        return 2 * self._query_width + 4 * self.heads.qkv_width

    @property
    def window(self) -> int:
        return 0

    @property
    def recompute_after(self) -> int:
        return self.rotary.switch

    def cost(self, context: int, exact: bool, backend: str) -> MixerCost:
        stack = self.queries * self.latent * max(self.unrotated, self.value_dim)
        attention = attention_scratch_bytes(self.heads, context, exact, backend)
        return MixerCost(
            page=PAGE_TOKENS * kv_token_bytes(self.heads, exact),
            state=0,
            scratch=attention + head_linear_scratch_bytes(stack, backend),
            q8_page=PAGE_TOKENS * q8_token_bytes(self.heads),
        )

    def lora_sites(self) -> LayerSites:
        return {
            f"self_attn.{module}": Site(name, first=0, outputs=outputs, inputs=inputs, width=outputs)
            for name, (module, outputs, inputs) in self._projections().items()
        }

    def new_state(self, ops: Ops[Value], pools: KvPools, exact: bool) -> Value:
        return ops.new_cache(self.heads, pools.pages, exact, pools.q8)

    def weights(self, layer: Parts) -> PartWeights:
        parts = layer.under("self_attn")
        weights = {"latent_norm": parts.vector(("kv_a_layernorm.weight", self.latent))}
        if self.query_rank:
            weights["query_norm"] = parts.vector(("q_a_layernorm.weight", self.query_rank))
        for name, (module, outputs, inputs) in self._projections().items():
            weights |= parts.linear(name, [(module, outputs)], inputs)
        weights["keys_up.0"], weights["values_up.0"] = self._stacks(parts)
        return weights

    def load(self, loader: PartLoader) -> LatentAttention:
        ops = loader.ops
        query_down = None
        if self.query_rank:
            query_down = (
                loader.projection("query_down"),
                ops.rms_norm(loader.floats("query_norm"), NORM_EPSILON),
            )
        by_head = np.arange(self._query_width).reshape(self.queries, -1)
        mixed = np.arange(self.queries * self.heads.dim).reshape(self.queries, -1)
        return LatentAttention(
            spec=self,
            query_down=query_down,
            query_up=loader.projection("query_up"),
            kv_down=loader.projection("kv_down"),
            latent_norm=ops.head_norms(loader.floats("latent_norm")[None], NORM_EPSILON),
            unrotated=ops.columns(by_head[:, : self.unrotated].ravel()),
            keys_up=ops.head_linear(loader.matrix("keys_up.0"), self.queries, self.latent),
            arrange=ops.columns(self._arrangement(by_head[:, self.unrotated :])),
            latents=ops.columns(mixed[:, self.rotated :].ravel()),
            values_up=ops.head_linear(loader.matrix("values_up.0"), self.queries, self.value_dim),
            output=loader.projection("attention_out"),
        )

    def prepare(self, ops: Ops[Value], batch: Batch) -> tuple[Step, Attend[Value]]:
        return ops.rope(self.heads, self.rotary, batch), ops.attention(self.heads, batch)

    @property
    def _query_width(self) -> int:
        return self.queries * (self.unrotated + self.rotated)

    def _projections(self) -> dict[str, tuple[str, int, int]]:
        """Returns the module, the outputs and the inputs of each plain matrix, by its stored name."""
        queries = {"query_up": ("q_proj", self._query_width, self.width)}
        if self.query_rank:
            queries = {
                "query_down": ("q_a_proj", self.query_rank, self.width),
                "query_up": ("q_b_proj", self._query_width, self.query_rank),
            }
        return queries | {
            "kv_down": ("kv_a_proj_with_mqa", self.latent + self.rotated, self.width),
            "attention_out": ("o_proj", self.width, self.queries * self.value_dim),
        }

    def _stacks(self, parts: Parts) -> tuple[Weight, Weight]:
        """Returns each head's matrix for keys, transposed, and each one's for values."""
        if parts.has("k_b_proj.0.weight"):  # llama.cpp's converter has cut them out already
            heads = range(self.queries)
            keys = [[parts.source(f"k_b_proj.{head}.weight", self.latent, self.unrotated)] for head in heads]
            values = [
                [parts.source(f"v_b_proj.{head}.weight", self.value_dim, self.latent)] for head in heads
            ]
            return parts.matrix(keys), parts.matrix(values)
        both = parts.source("kv_b_proj.weight", self.queries * (self.unrotated + self.value_dim), self.latent)
        return (
            parts.derived(head_slices(both, self.queries, slice(self.unrotated)), transposed=True),
            parts.derived(head_slices(both, self.queries, slice(self.unrotated, None))),
        )

    def _arrangement(self, rotated_queries: Indices) -> Indices:
        """Returns the columns of [queries, absorbed queries, latent, rotated key] that make attention's row."""
        heads = self.queries + 1
        latents = self._query_width + np.arange(heads * self.latent).reshape(heads, -1)
        rotated_key = latents[-1, -1] + 1 + np.arange(self.rotated)
        rotated = np.vstack([rotated_queries, rotated_key])
        halves = [rotated[:, ::2], rotated[:, 1::2]] if self.interleaved else [rotated]
        return np.hstack([*halves, latents]).ravel()
