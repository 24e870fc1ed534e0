"""The gated delta net of Qwen3-Next and Qwen3.5: linear attention, with a state of fixed size in place of KV.

Each head's state is a matrix that maps keys to values. A token decays it, corrects what its key recalls towards
its value, and reads it with its query. A short causal convolution comes before, and a gated norm after.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from engines.adapters.sites import LayerSites, Site
from engines.backends.delta_net import CONV_TAPS, SEQUENCES_AT_ONCE, DeltaHeads, Recur
from engines.backends.ops import Ops, Value
from engines.backends.sizes import CORE
from engines.batch import Batch
from engines.conversion.weight import Weight
from engines.kv_pools import LEAST_CELLS, PAGES_PER_CELL, KvPools
from engines.native.blocks import MixerCost, StateKind
from engines.native.forward_pass import ForwardPass, Projection
from engines.native.loader import PartLoader, PartWeights
from engines.native.parts import Parts
from engines.precision import Precision

Step = Callable[[Value], Value]
Modules = list[tuple[str, int]]  # each with its outputs


@dataclass(frozen=True, slots=True, kw_only=True)
class DeltaNet:
    spec: "DeltaNetSpec"
    qkvz: Projection
    sort_qkvz: Step | None
    strengths: Projection
    sort_strengths: Step | None
    constants: tuple[Value, Value, Value]  # as `Recur` takes them
    output: Projection

    def __call__(self, x: Value, cells: Value, forward: ForwardPass) -> Value:
        recur = forward.once(self.spec.prepare)
        qkvz = self.qkvz(x, forward)
        if self.sort_qkvz:
            qkvz = self.sort_qkvz(qkvz)
        strengths = self.strengths(x, forward)
        if self.sort_strengths:
            strengths = self.sort_strengths(strengths)
        return recur(qkvz, strengths, cells, *self.constants)  # [rows, value heads * value_dim]


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec:
    """Its matrices keep the checkpoint's order of rows, so that quantized blocks and adapters fit as they are."""

    width: int
    heads: DeltaHeads
    # Qwen3-Next's projections give all that one key head needs, and then all that the next needs.
    qkvz_by_head: bool
    strengths_by_head: bool

    @property
    def state_kind(self) -> StateKind:
        return StateKind.RECURRENT

    @property
    def activations(self) -> int:
        return 4 * self.heads.qkvz_width  # torch's convolution and chunks make copies

    @property
    def window(self) -> int:
        return 0

    @property
    def recompute_after(self) -> int:
        return 0

    def cost(self, context: int, exact: bool, backend: str) -> MixerCost:
        cell = 4 * self.heads.cell_floats
        return MixerCost(
            page=-(-cell // PAGES_PER_CELL),
            state=LEAST_CELLS * cell,
            scratch=0 if backend == CORE else 3 * SEQUENCES_AT_ONCE * cell,
        )

    def lora_sites(self) -> LayerSites:
        if self.heads.tiled:  # an adapter has its value heads in another order
            return {}
        out = Site("delta_out", first=0, outputs=self.width, inputs=self.heads.value_width, width=self.width)
        sites = {"linear_attn.out_proj": out}
        for name, modules in {"qkvz": self._qkvz_modules(), "strengths": self._strength_modules()}.items():
            fused = sum(outputs for _, outputs in modules)
            first = 0
            for module, outputs in modules:
                sites[f"linear_attn.{module}"] = Site(name, first, outputs, inputs=self.width, width=fused)
                first += outputs
        return sites

    def new_state(self, ops: Ops[Value], pools: KvPools, exact: bool) -> Value:
        return ops.new_cells(self.heads, pools.cells)

    def weights(self, layer: Parts) -> PartWeights:
        parts = layer.under("linear_attn")
        heads = self.heads
        # They are few, and an error in a decay compounds over the tokens.
        finer = parts.at(Precision.Q8) if parts.precision is Precision.Q4 else parts
        # llama.cpp's converter drops a dimension of the taps, and stores -exp(A_log).
        converted = parts.has("rates")
        taps = (heads.channels, CONV_TAPS) if converted else (heads.channels, 1, CONV_TAPS)
        rates = "rates" if converted else "A_log"
        return {
            **parts.linear("qkvz", self._qkvz_modules(), self.width),
            **finer.linear("strengths", self._strength_modules(), self.width),
            **parts.linear("delta_out", [("out_proj", self.width)], heads.value_width),
            "taps": Weight(((parts.source("conv1d.weight", *taps),),)),
            "rates" if converted else "log_rates": parts.vector((rates, heads.values)),
            "decay_bias": parts.vector(("dt_bias", heads.values)),
            "delta_norm": parts.vector(("norm.weight", heads.value_dim)),
        }

    def load(self, loader: PartLoader) -> DeltaNet:
        ops = loader.ops
        heads = self.heads
        if "rates" in loader.weights:
            rates = loader.floats("rates")
        else:  # rounding a double hides the last-bit differences between machines
            rates = -np.exp(loader.floats("log_rates").astype(np.float64)).astype(np.float32)
        qkvz = self._sorted_columns(heads.key_width, heads.key_width, heads.value_width, heads.value_width)
        strengths = self._sorted_columns(heads.values, heads.values)
        return DeltaNet(
            spec=self,
            qkvz=loader.projection("qkvz"),
            sort_qkvz=ops.columns(qkvz) if self.qkvz_by_head else None,
            strengths=loader.projection("strengths"),
            sort_strengths=ops.columns(strengths) if self.strengths_by_head else None,
            constants=(
                ops.constant(loader.floats("taps").reshape(-1, CONV_TAPS).T.flatten()),
                ops.constant(np.concatenate([rates, loader.floats("decay_bias")])),
                ops.constant(loader.floats("delta_norm")),
            ),
            output=loader.projection("delta_out"),
        )

    def prepare(self, ops: Ops[Value], batch: Batch) -> Recur[Value]:
        return ops.delta_net(self.heads, batch)

    def _qkvz_modules(self) -> Modules:
        if self.qkvz_by_head:
            return [("in_proj_qkvz", self.heads.qkvz_width)]
        return [("in_proj_qkv", self.heads.channels), ("in_proj_z", self.heads.value_width)]

    def _strength_modules(self) -> Modules:
        if self.strengths_by_head:
            return [("in_proj_ba", 2 * self.heads.values)]
        return [("in_proj_b", self.heads.values), ("in_proj_a", self.heads.values)]

    def _sorted_columns(self, *widths: int) -> NDArray[np.integer]:
        """Returns the columns that bring together each kind of output, of those widths, from a row by key head."""
        by_head = np.arange(sum(widths)).reshape(self.heads.keys, -1)
        kinds = np.split(by_head, np.cumsum(widths[:-1]) // self.heads.keys, axis=1)
        return np.concatenate([kind.ravel() for kind in kinds])
