"""Works out the memory that a model takes on the transformers engine."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from engines.backends.sizes import CORE, matrix_bytes, scratch_bytes
from engines.batch import PAGE_TOKENS
from engines.hf.architecture import Architecture
from engines.hf.experts import Place, chosen_experts
from engines.hf.probe import F32_BYTES, Measures
from engines.hf.runners import SCORE_PAIRS
from engines.hf.slots import SLOTS
from engines.hf.tensors import HfTensor, TensorKind
from engines.interface import HEAD_PART, LOGIT_ROWS, Footprint, LayerFootprint, layer_part
from engines.offload.sizes import ExpertBytes
from engines.precision import Precision


@dataclass(frozen=True)
class Sizer:
    architecture: Architecture
    tensors: Mapping[str, HfTensor]
    experts: Mapping[str, Mapping[str, list[list[Place]]]]  # from `find_experts`
    buffer_bytes: Mapping[str, int]  # by part
    measures: Measures

    def footprint(self, precision: Precision, rows: int, backend: str, kv_dtype: torch.dtype) -> Footprint:
        held = self._held_bytes(precision, backend)
        read = self._read_bytes(precision, backend)
        layers = []
        least_cache = 0
        for index, state in enumerate(self.measures.states):
            part = layer_part(index)
            modules = self.experts.get(part, {}).values()
            mixtures = [self._expert_bytes(experts, precision, backend) for experts in modules]
            for mixture in mixtures:
                least_cache = max(least_cache, mixture.least_cache)
            layers.append(
                LayerFootprint(
                    weights=held[part],
                    page=PAGE_TOKENS * state.token_values * kv_dtype.itemsize,
                    state=SLOTS * state.fixed_bytes,
                    read=read[part],
                    experts=sum(mixture.total for mixture in mixtures),
                )
            )
        return Footprint(
            layers=tuple(layers),
            head=held[HEAD_PART],
            head_read=read[HEAD_PART],
            working=F32_BYTES * self._working_values(rows),
            least_cache=least_cache,
            context_working=0 if self.architecture.encoder_decoder else F32_BYTES * self._attention_values(0),
        )

    def _held_bytes(self, precision: Precision, backend: str) -> Counter[str]:
        """Returns the bytes of each part, once it is loaded."""
        held = Counter(self.buffer_bytes)
        for name, tensor in self.tensors.items():
            # The C core reads tied weights in place. Others copy what they multiply by, and leave tables mapped.
            is_held = tensor.stored_as == name if backend == CORE else tensor.kind is not TensorKind.TABLE
            if is_held:
                held[tensor.stored_in] += tensor.weight(precision).size(backend)
        return held

    def _read_bytes(self, precision: Precision, backend: str) -> Counter[str]:
        """Returns the bytes of each part that one token of an answer reads. An encoder reads only the prompt."""
        chosen = chosen_experts(self.architecture.text)
        shares: dict[str, float] = {}
        for modules in self.experts.values():
            for experts in modules.values():
                share = min(1, chosen / len(experts))
                shares |= {name: share for places in experts for name, _ in places}
        read: Counter[str] = Counter()
        for name, tensor in self.tensors.items():
            if tensor.kind is not TensorKind.TABLE and not name.startswith("encoder."):
                read[tensor.part] += round(tensor.weight(precision).size(backend) * shares.get(name, 1))
        return read

    def _expert_bytes(self, experts: list[list[Place]], precision: Precision, backend: str) -> ExpertBytes:
        each = 0
        scratch = 0
        for name, _ in experts[0]:
            weight = self.tensors[name].weight(precision)
            shape = (weight.outputs_each, weight.inputs)
            each += matrix_bytes(precision, *shape, backend)
            stored = matrix_bytes(precision, *shape, CORE)
            scratch = max(scratch, scratch_bytes(stored, math.prod(shape), backend))
        chosen = chosen_experts(self.architecture.text)
        return ExpertBytes(each=each, count=len(experts), chosen=chosen, scratch=scratch)

    def _working_values(self, rows: int) -> int:
        measures = self.measures
        context = self.architecture.max_context
        logit_rows = min(rows, LOGIT_ROWS)
        if self.architecture.encoder_decoder:
            rows = context
            logit_rows = context
            pairs = context * context
        else:
            pairs = min(rows * context, SCORE_PAIRS)
        # A layer's activations, and as much again for the allocator and for frames in flight.
        values = 2 * rows * (4 * measures.width + 3 * self._widest_product())
        values += 2 * logit_rows * measures.vocab_size
        if self.architecture.stepwise:
            # A first piece's scan holds one layer's state for every row, four times.
            state_values = sum(state.fixed_bytes for state in measures.states) // F32_BYTES
            values += 4 * rows * state_values // len(measures.states)
        return values + self._attention_values(pairs)

    def _widest_product(self) -> int:
        widths = [
            tensor.weight(Precision.F32).outputs_each
            for tensor in self.tensors.values()
            if tensor.kind in (TensorKind.LINEAR, TensorKind.EXPERTS) and not tensor.vocabulary
        ]
        return max(widths, default=0)

    def _attention_values(self, pairs: int) -> int:
        """Counts attention's scores three times, and one layer's KV joined and then repeated by head."""
        kv = max(state.token_values for state in self.measures.states)
        if not kv:
            return 0
        text = self.architecture.text
        layer_configs = [text] if self.architecture.encoder_decoder else text.per_layer_config
        most_heads = 0
        repeats = 0
        for layer in layer_configs:
            heads = getattr(layer, "num_attention_heads", None) or 1
            kv_heads = getattr(layer, "num_key_value_heads", None) or heads
            most_heads = max(most_heads, heads)
            repeats = max(repeats, heads // kv_heads)
        return 3 * pairs * most_heads + self.architecture.max_context * kv * (1 + repeats)
