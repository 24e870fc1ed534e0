"""Sizes, converts and assembles shards of any text generator that transformers has."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from engines.backends.ops import Ops
from engines.backends.torch.ops import TorchOps
from engines.batch import PAGE_TOKENS
from engines.capabilities import Capabilities
from engines.formats.checkpoint import Checkpoint
from engines.formats.pieces import Pieces, whole
from engines.hf import families
from engines.hf.architecture import Architecture, refusing
from engines.hf.assemble import assemble
from engines.hf.experts import Place, chosen_experts, find_experts
from engines.hf.offloading import Offloading
from engines.hf.probe import check_state, measure
from engines.hf.runners import SCORE_PAIRS, Causal, EncoderDecoder, Runner
from engines.hf.shard import HfShard
from engines.hf.slots import Slots
from engines.hf.sources import find_sources
from engines.hf.split import Split
from engines.hf.weights import Kind, convert, list_weights, part_of
from engines.interface import HEAD_PART, LOGIT_ROWS, Footprint, MappedPart, Part, Shard, shard_parts
from engines.offload.cache import ExpertCache
from engines.offload.sizes import ExpertBytes, scratch_bytes
from engines.precision import Precision, StoragePrecision

SLOTS = 8  # sequences run one after another, so more would add recurrent state and no speed


class HfEngine:
    name = "transformers"

    def __init__(self, config: Mapping[str, Any], checkpoint: Checkpoint) -> None:
        self._architecture = architecture = Architecture(config)
        model = architecture.build()
        layers = architecture.layer_names(model)
        self.layers = len(layers)
        self.max_context = architecture.max_context
        self.own_precision = _own_precision(architecture, checkpoint)
        self.capabilities = Capabilities(
            paged=False,
            slots=SLOTS,
            unsplittable=families.unsplittable(architecture.family),
            whole_prompt=architecture.encoder_decoder,
        )
        with refusing(f"find this {architecture.family} model's weights"):
            self._sources = find_sources(architecture, model, checkpoint)
            self._weights = list_weights(model, layers, self._sources)
        self._experts = find_experts(self._weights)
        self._buffer_bytes: Counter[str] = Counter()
        for name, buffer in model.named_non_persistent_buffers():
            self._buffer_bytes[part_of(name, layers)] += buffer.nbytes

        parts = shard_parts(range(self.layers))
        cpu = TorchOps(torch.device("cpu"))
        with refusing(f"run this {architecture.family} model"):
            hollow = assemble(architecture, self._weights, parts, {}, Precision.F32, cpu)
            self._measures = measure(self._whole(hollow), hollow, layers)
        self.vocab_size = self._measures.vocab_size

    def footprint(self, precision: StoragePrecision, rows: int, on_core: bool) -> Footprint:
        precision = Precision(precision)
        sizes = self._buffer_bytes.copy()
        for name, weight in self._weights.items():
            # The C core reads tied weights in place. torch's kernels copy each one that they multiply by.
            if weight.stored_as == name or (not on_core and weight.kind is not Kind.TABLE):
                sizes[weight.part] += weight.size(precision, on_core)
        head = sizes.pop(HEAD_PART)
        token_values = self._per_layer(self._measures.token_values)
        reads = self._read_bytes(precision, on_core)
        experts = [self._expert_bytes(each, precision, on_core) for each in self._experts.values()]
        dense = sizes.copy()
        for path, each in zip(self._experts, experts, strict=True):
            dense[self._part_of(path)] -= each.total
        return Footprint(
            layer=self._per_layer(sizes.values()),
            head=head,
            page=PAGE_TOKENS * max(1, token_values) * self._kv_dtype(precision).itemsize,
            working=self._working_bytes(rows),
            layer_read=(reads.total() - reads[HEAD_PART]) // self.layers,
            head_read=reads[HEAD_PART],
            experts=self._per_layer(sizes.values()) - self._per_layer(dense.values()),
            least_cache=max((each.least_cache for each in experts), default=0),
        )

    def convert(self, part: str, precision: StoragePrecision) -> Part:
        return {name: whole(tensor) for name, tensor in self.stream(part, precision).items()}

    def stream(self, part: str, precision: StoragePrecision) -> dict[str, Tensor | Pieces]:
        precision = Precision(precision)
        return {
            name: convert(name, weight, self._sources[name], precision)
            for name, weight in self._weights.items()
            if weight.part == part and weight.stored_as == name
        }

    def load(
        self,
        layers: range,
        read: Callable[[str], Part],
        precision: StoragePrecision,
        pages: int,
        ops: Ops,
        cache: ExpertCache | None = None,
    ) -> Shard:
        precision = Precision(precision)
        architecture = self._architecture
        parts = shard_parts(layers)
        if self.capabilities.unsplittable and layers != range(self.layers):
            raise ValueError(f"the model can't be split: {self.capabilities.unsplittable}")
        read_parts = [read(part) for part in parts]
        stored = {name: tensor for part in read_parts for name, tensor in part.items()}
        for name, weight in self._weights.items():
            if weight.part in parts and weight.stored_as not in stored:
                raise ValueError(f"the stored {weight.part} has no {name}")
        mapped = [part for part in read_parts if isinstance(part, MappedPart)]
        modules = {path: each for path, each in self._experts.items() if self._part_of(path) in parts}
        offloading = Offloading(cache, modules, len(mapped) == len(parts)) if cache else None
        # Every stage runs what precedes layer 0, though only the head has its weights.
        model = assemble(architecture, self._weights, {HEAD_PART, *parts}, stored, precision, ops, offloading)
        for each in mapped if cache else ():  # the experts keep it mapped, with what was copied
            each.shed()
        if self.capabilities.unsplittable:
            runner = self._whole(model)
        else:
            runner = Split(architecture, model, layers, self._measures.extras, self._kv_dtype(precision))
        if not families.is_verified(architecture.family):
            with refusing(f"run this {architecture.family} model"):
                check_state(runner, model, self.vocab_size, ops.device, precision is Precision.F32)
        return HfShard(
            runner=runner,
            slots=Slots(SLOTS, pages),
            device=ops.device,
            pages=pages,
            width=self._measures.width,
            vocab_size=self.vocab_size,
            first=layers.start == 0,
            last=layers.stop == self.layers,
        )

    def _per_layer(self, sizes: Collection[int]) -> int:
        """A split may put the largest layers together."""
        return math.ceil(sum(sizes) / self.layers) if self.capabilities.unsplittable else max(sizes)

    def _part_of(self, experts: str) -> str:
        return self._weights[self._experts[experts][0][0][0]].part

    def _expert_bytes(self, experts: list[list[Place]], precision: Precision, on_core: bool) -> ExpertBytes:
        matrices = [replace(w := self._weights[name], shape=w.shape[-2:]) for name, _ in experts[0]]
        return ExpertBytes(
            each=sum(w.size(precision, on_core) for w in matrices),
            count=len(experts),
            chosen=chosen_experts(self._architecture.text),
            scratch=max(
                scratch_bytes(w.size(precision, True), math.prod(w.shape), on_core) for w in matrices
            ),
        )

    def _read_bytes(self, precision: Precision, on_core: bool) -> Counter[str]:
        """By part, for one token of an answer. An encoder reads only the prompt."""
        chosen = chosen_experts(self._architecture.text)
        shares = {
            name: min(1, chosen / len(experts))
            for experts in self._experts.values()
            for expert in experts
            for name, _ in expert
        }
        reads: Counter[str] = Counter()
        for name, weight in self._weights.items():
            if weight.kind is not Kind.TABLE and not name.startswith("encoder."):
                reads[weight.part] += round(weight.size(precision, on_core) * shares.get(name, 1))
        return reads

    def _whole(self, model: Any) -> Runner:
        return (EncoderDecoder if self._architecture.encoder_decoder else Causal)(self._architecture, model)

    def _kv_dtype(self, precision: Precision) -> torch.dtype:
        """Models that aren't split may read the cache directly, and expect their own dtype there."""
        return (
            torch.float32 if precision is Precision.F32 or self.capabilities.unsplittable else torch.float16
        )

    def _working_bytes(self, rows: int) -> int:
        measures = self._measures
        text = self._architecture.text
        context = self.max_context
        logit_rows = min(rows, LOGIT_ROWS)
        if self.capabilities.whole_prompt:
            rows = context
            logit_rows = context
            pairs = context * context
        else:
            pairs = min(rows * context, SCORE_PAIRS)
        matrices = [w for w in self._weights.values() if w.kind is not Kind.DENSE and not w.vocabulary]
        widest = max((weight.outputs for weight in matrices if weight.kind is not Kind.TABLE), default=0)
        # A layer's activations, and as much again for the allocator and for frames in flight.
        values = 2 * rows * (4 * measures.width + 3 * widest) + 2 * logit_rows * self.vocab_size
        values += SLOTS * measures.fixed_values
        if self._architecture.stepwise:
            # A first piece's scan holds one layer's state for every row, four times.
            values += 4 * rows * measures.fixed_values // self.layers
        kv = max(measures.token_values)
        if kv:
            layer_configs = [text] if self.capabilities.whole_prompt else text.per_layer_config
            heads = [getattr(layer, "num_attention_heads", None) or 1 for layer in layer_configs]
            shared = [getattr(layer, "num_key_value_heads", None) for layer in layer_configs]
            repeats = max(count // (groups or count) for count, groups in zip(heads, shared, strict=True))
            # Attention holds its scores three times, and one layer's KV joined and then repeated by head.
            values += 3 * pairs * max(heads) + context * kv * (1 + repeats)
        return 4 * values


def _own_precision(architecture: Architecture, checkpoint: Checkpoint) -> Precision:
    if architecture.mxfp4:  # its levels are unevenly spaced, so q4 would round them a second time
        return Precision.Q8
    largest = max(checkpoint.entries.values(), key=lambda entry: entry.length, default=None)
    return Precision.F32 if largest and largest.dtype == "F32" else Precision.BF16
