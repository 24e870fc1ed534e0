"""Grouped-query attention, the mixer of every family so far."""

from collections.abc import Callable
from dataclasses import dataclass

from engines.adapters.sites import LayerSites, Site
from engines.backends.ops import Attend, Heads, Ops, Rotary, Value
from engines.backends.sizes import attention_scratch_bytes, kv_token_bytes
from engines.batch import PAGE_TOKENS, Batch
from engines.native.blocks import MixerCost, StateKind
from engines.native.forward_pass import ForwardPass, Projection
from engines.native.loader import Norm, PartLoader, PartWeights
from engines.native.parts import Parts

Rope = Callable[[Value], Value]


@dataclass(frozen=True, slots=True)
class Attention:
    spec: "AttentionSpec"
    qkv: Projection
    head_norms: Norm | None
    sinks: Value | None
    output: Projection

    def __call__(self, x: Value, cache: Value, forward: ForwardPass) -> Value:
        rope, attend = forward.once(self.spec.prepare)
        qkv = self.qkv(x, forward)
        if self.head_norms:
            qkv = self.head_norms(qkv)
        if rope:
            qkv = rope(qkv)
        return attend(qkv, cache, self.sinks)  # [rows, heads * head_dim]


@dataclass(frozen=True)
class AttentionSpec:
    """Layers that attend alike share one of these, and so share what it prepares for a batch."""

    width: int
    heads: Heads
    rotary: Rotary | None
    head_norms: bool
    qkv_bias: bool
    output_bias: bool
    sinks: bool

    @property
    def state_kind(self) -> StateKind:
        return StateKind.WINDOWED if self.heads.window else StateKind.PAGED

    @property
    def activations(self) -> int:
        return self.heads.qkv_width

    @property
    def recompute_after(self) -> int:
        return self.rotary.switch if self.rotary else 0

    def cost(self, context: int, exact: bool, backend: str) -> MixerCost:
        """A windowed layer costs as much as any other: it still holds the KV that has left its window."""
        return MixerCost(
            page=PAGE_TOKENS * kv_token_bytes(self.heads, exact),
            state=0,
            scratch=attention_scratch_bytes(self.heads, context, exact, backend),
        )

    def lora_sites(self) -> LayerSites:
        fused = self.heads.qkv_width
        queries = self.heads.queries * self.heads.dim
        keys = self.heads.kv * self.heads.dim

        def within_qkv(first: int, outputs: int) -> Site:
            return Site("qkv", first=first, outputs=outputs, inputs=self.width, width=fused)

        output = Site("attention_out", first=0, outputs=self.width, inputs=queries, width=self.width)
        return {
            "self_attn.q_proj": within_qkv(0, queries),
            "self_attn.k_proj": within_qkv(queries, keys),
            "self_attn.v_proj": within_qkv(queries + keys, keys),
            "self_attn.qkv_proj": within_qkv(0, fused),  # some checkpoints, like Phi-3's, are fused already
            "self_attn.o_proj": output,
        }

    def new_state(self, ops: Ops[Value], pages: int, exact: bool) -> Value:
        return ops.new_cache(self.heads, pages, exact)

    def weights(self, layer: Parts) -> PartWeights:
        parts = layer.under("self_attn")
        dim = self.heads.dim
        queries = self.heads.queries * dim
        keys = self.heads.kv * dim
        modules = [("q_proj", queries), ("k_proj", keys), ("v_proj", keys)]
        if parts.has("qkv_proj.weight"):
            modules = [("qkv_proj", self.heads.qkv_width)]
        weights = parts.linear("qkv", modules, self.width, self.qkv_bias)
        weights |= parts.linear("attention_out", [("o_proj", self.width)], queries, self.output_bias)
        if self.head_norms:
            weights["head_norms"] = parts.vector(("q_norm.weight", dim), ("k_norm.weight", dim))
        if self.sinks:
            weights["sinks"] = parts.vector(("sinks", self.heads.queries))
        return weights

    def load(self, loader: PartLoader) -> Attention:
        head_norms = None
        if self.head_norms:
            head_norms = loader.head_norms("head_norms", self.heads.queries, self.heads.kv)
        sinks = loader.ops.constant(loader.floats("sinks")) if self.sinks else None
        return Attention(
            self, loader.projection("qkv"), head_norms, sinks, loader.projection("attention_out")
        )

    def prepare(self, ops: Ops[Value], batch: Batch) -> tuple[Rope | None, Attend[Value]]:
        rope = ops.rope(self.heads, self.rotary, batch) if self.rotary else None
        return rope, ops.attention(self.heads, batch)
