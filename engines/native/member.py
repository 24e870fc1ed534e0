"""The native engine as one member of a group has it: the same decoder, over a share of each matrix."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from engines.adapters.lora_set import LoraSet
from engines.backends.interface import Backend
from engines.backends.ops import Value
from engines.backends.sizes import CORE
from engines.batch import Batch
from engines.buffers import HiddenStates
from engines.conversion.convert import convert
from engines.conversion.cuts import with_experts, with_rows
from engines.conversion.weight import Weight
from engines.errors import ModelError
from engines.formats.matrix import PANEL
from engines.formats.pieces import Converted, Pieces, whole
from engines.groups import Exchange, Share
from engines.interface import HEAD_PART, MappedPart, MemberShard, Part, layer_index
from engines.kv_pools import KvPools
from engines.native.attention import AttentionSpec
from engines.native.blocks import Block, Mixer
from engines.native.cuts import EXPERT_STACKS, PartCuts, gathered_cut, layer_cuts, own_attention
from engines.native.decoder import Decoder
from engines.native.engine import NativeEngine
from engines.native.forward_pass import ForwardPass
from engines.native.group import Group
from engines.native.head import DecoderHead
from engines.native.layer import DecoderLayer, LayerSpec
from engines.native.loader import PartLoader, PartWeights
from engines.native.share_loader import ShareLoader
from engines.native.vocabulary import check_copy
from engines.offload.cache import ExpertCache
from engines.precision import Precision, StoragePrecision

SHARE_FORMAT = 1  # in a stored share's name. Raise it when a share would hold other rows.
EMBEDDING = "embedding.0"
OUTPUT = "output.0"


@dataclass(frozen=True, slots=True)
class _NoHeads:
    """The attention of a member that has no KV head. It still computes its outputs of the projection."""

    no_columns: Callable[[Value], Value]
    output: Block

    def __call__(self, x: Value, state: Value, forward: ForwardPass) -> Value:
        return self.no_columns(x)


@dataclass(frozen=True)
class _NoHeadsSpec(AttentionSpec):
    def new_state(self, *_: object, **__: object) -> None:
        return None

    def load(self, loader: PartLoader) -> Mixer:  # type: ignore[override]
        return _NoHeads(loader.ops.columns(np.arange(0)), loader.projection("attention_out"))


@dataclass(frozen=True, kw_only=True)
class MemberDecoder(Decoder):
    rank: int
    logit_widths: tuple[int, ...]

    def joined(self, exchange: Exchange) -> "MemberDecoder":
        group = Group(exchange)
        if self.head is None:
            return replace(self, group=group)
        own_logits = self.head.output

        def output(x: Value, add: Value | None = None) -> Value:
            logits: Value = group.collect_columns(own_logits(x), self.logit_widths)
            return logits

        return replace(self, group=group, head=replace(self.head, output=output))

    def embed(self, tokens: Sequence[int], batch: Batch) -> HiddenStates:
        h, _ = self._first_rows(tokens, batch)
        return self.ops.download(h)


class NativeMember(NativeEngine):
    """Its parts hold only the member's panels and experts, and its states only the member's KV heads."""

    def __init__(self, engine: NativeEngine, share: Share) -> None:
        self._share = share
        self._output_cut = gathered_cut(engine.vocab_size, share)
        super().__init__(engine.config, engine.checkpoint)

    def stored_name(self, part: str) -> str:
        digest = hashlib.sha256(repr((self._share.sizes, self._share.rank)).encode()).hexdigest()[:12]
        return f"{super().stored_name(part)}-share{SHARE_FORMAT}-{digest}"

    def convert(self, part: str, precision: StoragePrecision) -> Converted:
        if part == HEAD_PART and self._share.rank == 0:
            check_copy(self._checkpoint, self._vocabulary)
        return {name: convert(weight) for name, weight in self._held(part, precision).items()}

    def cut(self, name: str, part: Part, precision: StoragePrecision) -> Part:
        weights = self._whole(name, precision)
        panels = self._held_panels(name, weights)
        own = {}
        for key, weight in self._held(name, precision).items():
            stored = part[key] if key in part else part[EMBEDDING]  # a tied output matrix
            if key in panels:
                runs = [stored[run.start : run.stop] for run in panels[key]]
                own[key] = whole(Pieces(weight.stored_shape, runs))
            else:
                own[key] = stored if key == EMBEDDING else stored.clone()
        if isinstance(part, MappedPart):
            part.shed()
        return own

    def load_part(
        self,
        name: str,
        part: Part,
        precision: StoragePrecision,
        backend: Backend,
        expert_cache: ExpertCache | None = None,
    ) -> DecoderHead | DecoderLayer:
        if backend.name != CORE or expert_cache:
            raise ModelError("a member of a group needs the C core, and its experts in memory")
        loader = ShareLoader(
            name=name,
            part=part,
            weights=self._held(name, precision),
            ops=backend.ops,
            norm_epsilon=self._config.norm_epsilon,
            norm_offset=self._config.family.norm_offset,
            expert_cache=None,
            whole=self._whole(name, precision),
            cuts=self._cuts(name),
            rank=self._share.rank,
        )
        if name == HEAD_PART:
            return self._load_head(loader, exact=precision is Precision.F32)
        return self._own_layer(layer_index(name)).load(loader)

    def new_state(self, layer: int, precision: StoragePrecision, pools: KvPools, backend: Backend) -> object:
        return self._own_layer(layer).mixer.new_state(backend.ops, pools, exact=precision is Precision.F32)

    def shard(
        self,
        layers: range,
        parts: Mapping[str, Any],
        states: Mapping[int, Any],
        precision: StoragePrecision,
        pages: int,
        backend: Backend,
        expert_cache: ExpertCache | None = None,
    ) -> MemberShard:
        decoder = super().shard(layers, parts, states, precision, pages, backend)
        assert isinstance(decoder, Decoder)
        outputs = {
            (index, name): cut.outputs
            for index in layers
            for name, cut in layer_cuts(self._config.layers[index], self._share).linears.items()
        }
        adapters = LoraSet(self._config.lora_sites, decoder.layer_ops, decoder.exact, outputs)
        fields = vars(replace(decoder, adapters=adapters))
        return MemberDecoder(**fields, rank=self._share.rank, logit_widths=self._output_cut.output_widths)

    def _own_layer(self, index: int) -> LayerSpec:
        layer = self._config.layers[index]
        if not isinstance(layer.mixer, AttentionSpec):
            return layer
        return replace(
            layer, mixer=own_attention(layer.mixer, self._share) or _NoHeadsSpec(**vars(layer.mixer))
        )

    def _load_head(self, loader: PartLoader, exact: bool) -> DecoderHead:
        embed: Callable[[Sequence[int]], Value] = _refuse_tokens
        if EMBEDDING in loader.weights:
            embed = loader.ops.embedding(loader.matrix(EMBEDDING), self._config.embedding_scale, exact)
        return DecoderHead(embed, loader.norm("norm"), loader.linear("output"), layer_inputs=None)

    def _cuts(self, part: str) -> PartCuts:
        if part == HEAD_PART:
            return PartCuts({"output": self._output_cut})
        return layer_cuts(self._config.layers[layer_index(part)], self._share)

    def _whole(self, part: str, precision: StoragePrecision) -> PartWeights:
        """Lists the whole part. Only the leader has the embedding, so a tied output matrix is listed apart."""
        weights = dict(self._weights(part, precision))
        if part == HEAD_PART:
            weights.setdefault(OUTPUT, weights[EMBEDDING])
            if self._share.rank > 0:
                del weights[EMBEDDING]
        return weights

    def _held(self, part: str, precision: StoragePrecision) -> dict[str, Weight]:
        weights = self._whole(part, precision)
        cuts = self._cuts(part)
        rows = cuts.held_rows(weights)
        held = {}
        for key, weight in weights.items():
            if key in rows:
                if rows[key]:
                    held[key] = with_rows(weight, rows[key])
            elif cuts.experts and key in EXPERT_STACKS:
                if cuts.experts[self._share.rank]:
                    held[key] = with_experts(weight, cuts.experts[self._share.rank])
            else:
                held[key] = weight
        return held

    def _held_panels(self, part: str, weights: PartWeights) -> dict[str, list[range]]:
        """Lists, for each matrix that is cut, the member's panels of the whole part's."""
        cuts = self._cuts(part)
        panels = {
            key: [range(run.start // PANEL, -(-run.stop // PANEL)) for run in runs]
            for key, runs in cuts.held_rows(weights).items()
        }
        for key in EXPERT_STACKS if cuts.experts else ():
            experts = cuts.experts[self._share.rank]
            each = -(-weights[key].outputs_each // PANEL)
            panels[key] = [range(each * experts.start, each * experts.stop)]
        return panels


def _refuse_tokens(tokens: Sequence[int]) -> Value:
    raise ValueError("only the leader of a group holds the embedding")
