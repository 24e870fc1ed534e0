"""Grouped-query attention, the mixer of most families."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from engines.adapters.sites import LayerSites, Site
from engines.backends.ops import Attend, Heads, Ops, Rotary, Value
from engines.backends.sizes import attention_scratch_bytes, kv_token_bytes
from engines.batch import PAGE_TOKENS, Batch
from engines.kv_pools import KvPools
from engines.native.blocks import MixerCost, StateKind
from engines.native.forward_pass import ForwardPass, Projection
from engines.native.loader import Norm, PartLoader, PartWeights
from engines.native.parts import Parts

Rope = Callable[[Value], Value]
Columns = Callable[[Value], Value]


@dataclass(frozen=True, slots=True)
class Attention:
    spec: "AttentionSpec"
    qkv: Projection
    ungated: Columns | None  # if the projection has gates too, these take its two parts
    gates: Columns | None
    head_norms: Norm | None
    sinks: Value | None
    output: Projection

    def __call__(self, x: Value, cache: Value, forward: ForwardPass) -> Value:
        rope, attend = forward.once(self.spec.prepare)
        projected = self.qkv(x, forward)
        qkv = self.ungated(projected) if self.ungated else projected
        if self.head_norms:
            qkv = self.head_norms(qkv)
        if rope:
            qkv = rope(qkv)
        mixed = attend(qkv, cache, self.sinks)  # [rows, heads * head_dim]
        return forward.ops.sigmoid_gate(mixed, self.gates(projected)) if self.gates else mixed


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
    value_norms: bool  # values are normed too, with no weight
    values_from_keys: bool  # one matrix makes both. It is stored twice.
    gated: bool  # each query head is followed by a gate for each of its outputs

    @property
    def state_kind(self) -> StateKind:
        return StateKind.WINDOWED if self.heads.window else StateKind.PAGED

    @property
    def activations(self) -> int:
        return self._projected_width * (2 if self.gated else 1)

    @property
    def window(self) -> int:
        return self.heads.window

    @property
    def recompute_after(self) -> int:
        return self.rotary.switch if self.rotary else 0

    def cost(self, context: int, exact: bool, backend: str) -> MixerCost:
        return MixerCost(
            page=0 if self.heads.borrows_kv else PAGE_TOKENS * kv_token_bytes(self.heads, exact),
            state=0,
            scratch=attention_scratch_bytes(self.heads, context, exact, backend),
        )

    def lora_sites(self) -> LayerSites:
        fused = self._projected_width
        queries = self.heads.queries * self.heads.dim
        sites = {
            # Some checkpoints, like Phi-3's, are fused already.
            "self_attn.qkv_proj": Site("qkv", first=0, outputs=fused, inputs=self.width, width=fused),
            "self_attn.o_proj": Site(
                "attention_out", first=0, outputs=self.width, inputs=queries, width=self.width
            ),
        }
        first = 0
        for module, outputs in self._qkv_modules():
            sites[f"self_attn.{module}"] = Site("qkv", first, outputs, inputs=self.width, width=fused)
            first += outputs
        if self.values_from_keys:  # an update would have to reach both copies
            sites.pop("self_attn.k_proj", None)
        return sites

    def new_state(self, ops: Ops[Value], pools: KvPools, exact: bool) -> Value | None:
        if self.heads.borrows_kv:
            return None
        pages = pools.window_pages if self.window and pools.window_pages else pools.pages
        return ops.new_cache(self.heads, pages, exact)

    def weights(self, layer: Parts) -> PartWeights:
        parts = layer.under("self_attn")
        heads = self.heads
        modules = self._qkv_modules()
        if parts.has("qkv_proj.weight"):
            modules = [("qkv_proj", self._projected_width)]
        queries = heads.queries * heads.dim
        weights = parts.linear("qkv", modules, self.width, self.qkv_bias)
        weights |= parts.linear("attention_out", [("o_proj", self.width)], queries, self.output_bias)
        if self.head_norms:
            normed = ["q_norm"] if heads.borrows_kv else ["q_norm", "k_norm"]
            weights["head_norms"] = parts.vector(*((f"{name}.weight", heads.dim) for name in normed))
        if self.sinks:
            weights["sinks"] = parts.vector(("sinks", heads.queries))
        return weights

    def load(self, loader: PartLoader) -> Attention:
        head_norms = self._load_head_norms(loader) if self.head_norms else None
        sinks = loader.ops.constant(loader.floats("sinks")) if self.sinks else None
        ungated, gates = self._load_columns(loader.ops) if self.gated else (None, None)
        return Attention(
            spec=self,
            qkv=loader.projection("qkv"),
            ungated=ungated,
            gates=gates,
            head_norms=head_norms,
            sinks=sinks,
            output=loader.projection("attention_out"),
        )

    def prepare(self, ops: Ops[Value], batch: Batch) -> tuple[Rope | None, Attend[Value]]:
        rope = ops.rope(self.heads, self.rotary, batch) if self.rotary else None
        return rope, ops.attention(self.heads, batch.for_windows() if self.window else batch)

    @property
    def _projected_width(self) -> int:
        return sum(outputs for _, outputs in self._qkv_modules())

    def _qkv_modules(self) -> list[tuple[str, int]]:
        queries = ("q_proj", self.heads.queries * self.heads.dim * (2 if self.gated else 1))
        if self.heads.borrows_kv:
            return [queries]
        keys = self.heads.kv * self.heads.dim
        return [queries, ("k_proj", keys), ("k_proj" if self.values_from_keys else "v_proj", keys)]

    def _load_columns(self, ops: Ops[Value]) -> tuple[Columns, Columns]:
        heads = self.heads
        gates = np.arange(2 * heads.queries * heads.dim).reshape(heads.queries, 2, heads.dim)[:, 1].ravel()
        return ops.columns(np.delete(np.arange(self._projected_width), gates)), ops.columns(gates)

    def _load_head_norms(self, loader: PartLoader) -> Norm:
        heads = self.heads
        if heads.borrows_kv:
            return loader.head_norms("head_norms", [heads.queries])
        return loader.head_norms("head_norms", [heads.queries, heads.kv], heads.kv if self.value_norms else 0)
