"""Sizes, converts and loads shards of any text generator that transformers has."""

import itertools
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from engines.adapters.peft import Shape
from engines.backends.interface import Backend
from engines.backends.tensors import tensor_backend
from engines.capabilities import Capabilities
from engines.conversion.convert import convert
from engines.errors import ModelError
from engines.formats.checkpoint import Checkpoint
from engines.formats.pieces import Pieces
from engines.hf import families
from engines.hf.architecture import Architecture, refusing
from engines.hf.assemble import assemble
from engines.hf.experts import find_experts
from engines.hf.footprint import Sizer
from engines.hf.loading import HfPartLoader, LoadedPart, LoadedTensor
from engines.hf.probe import check_state, measure
from engines.hf.runners import CausalRunner, EncoderDecoderRunner, Runner
from engines.hf.shard import HfShard
from engines.hf.slots import SLOTS, Slots
from engines.hf.sources import find_readers
from engines.hf.split import SplitRunner
from engines.hf.tensors import list_tensors, part_of
from engines.interface import HEAD_PART, Footprint, MappedPart, Part, Shard, TensorEngine, shard_parts
from engines.kv_pools import KvPools
from engines.offload.cache import ExpertCache
from engines.precision import Precision, StoragePrecision


class HfEngine(TensorEngine):
    name = "transformers"

    def __init__(self, config: Mapping[str, Any], checkpoint: Checkpoint) -> None:
        architecture = Architecture(config)
        self._architecture = architecture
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
            self._tensors = list_tensors(model, layers, find_readers(architecture, model, checkpoint))
        self._experts = find_experts(self._tensors)
        buffer_bytes: Counter[str] = Counter()
        for name, buffer in model.named_non_persistent_buffers():
            buffer_bytes[part_of(name, layers)] += buffer.nbytes

        parts = shard_parts(range(self.layers))
        with refusing(f"run this {architecture.family} model"):
            hollow = assemble(architecture, self._tensors, parts, {}, torch.device("cpu"))
            self._measures = measure(self._whole_runner(hollow), hollow, layers)
        self.vocab_size = self._measures.vocab_size
        self._sizer = Sizer(
            architecture=architecture,
            tensors=self._tensors,
            experts=self._experts,
            buffer_bytes=buffer_bytes,
            measures=self._measures,
        )
        self._checked: set[tuple[Precision, str, str]] = set()  # with the backend's name and its device

    def footprint(self, precision: StoragePrecision, rows: int, backend: str) -> Footprint:
        precision = Precision(precision)
        return self._sizer.footprint(precision, rows, tensor_backend(backend), self._kv_dtype(precision))

    def stored_name(self, part: str) -> str:
        return part

    def convert(self, part: str, precision: StoragePrecision) -> dict[str, Tensor | Pieces]:
        return {
            name: convert(tensor.weight(Precision(precision)))
            for name, tensor in self._tensors.items()
            if tensor.part == part and tensor.stored_as == name
        }

    def lora_bytes(self, layer: int, shapes: Mapping[str, Shape]) -> int:
        raise ModelError("the transformers engine takes no adapters")

    def load_part(
        self,
        name: str,
        part: Part,
        precision: StoragePrecision,
        backend: Backend,
        expert_cache: ExpertCache | None = None,
    ) -> LoadedPart:
        tensors = {key: tensor for key, tensor in self._tensors.items() if tensor.stored_in == name}
        for key, tensor in tensors.items():
            if tensor.stored_as not in part:
                raise ValueError(f"the stored {name} has no {key}")
        loader = HfPartLoader(tensors, part, Precision(precision), backend.tensor_ops)
        if expert_cache:
            for path, experts in self._experts.get(name, {}).items():
                loader.offload(path, experts, expert_cache, mapped=isinstance(part, MappedPart))
        loaded = loader.load()
        if expert_cache and isinstance(part, MappedPart):  # the experts keep it mapped, with what was copied
            part.shed()
        return loaded

    def new_state(self, layer: int, precision: StoragePrecision, pools: KvPools, backend: Backend) -> None:
        """Allocates nothing: a shard keeps each sequence's state by slot, in transformers' own cache."""

    def shard(
        self,
        layers: range,
        parts: Mapping[str, Any],
        states: Mapping[int, object],
        precision: StoragePrecision,
        pages: int,
        backend: Backend,
        expert_cache: ExpertCache | None = None,
    ) -> Shard:
        precision = Precision(precision)
        if self.capabilities.unsplittable and layers != range(self.layers):
            raise ValueError(f"the model can't be split: {self.capabilities.unsplittable}")
        device = backend.tensor_ops.device
        model = self._assemble({name: parts[name] for name in shard_parts(layers)}, device)
        if self.capabilities.unsplittable:
            runner = self._whole_runner(model)
        else:
            kv_dtype = self._kv_dtype(precision)
            runner = SplitRunner(self._architecture, model, layers, self._measures.extras, kv_dtype)
        self._check_once(runner, model, precision, backend)
        return HfShard(
            runner=runner,
            slots=Slots(SLOTS, pages),
            device=device,
            pages=pages,
            width=self._measures.width,
            vocab_size=self.vocab_size,
            first=layers.start == 0,
            last=layers.stop == self.layers,
        )

    def _assemble(self, parts: Mapping[str, LoadedPart], device: torch.device) -> Any:
        loaded: dict[str, LoadedTensor] = {}
        for part in parts.values():
            loaded |= part.tensors
        for name, tensor in self._tensors.items():
            if tensor.part in parts and name not in loaded:
                raise ValueError(f"{name} is tied to {tensor.stored_as}, which another shard holds")
        # Every stage runs what precedes layer 0, though only the head has its weights.
        model = assemble(self._architecture, self._tensors, {HEAD_PART, *parts}, loaded, device)

        offloaded = {path: experts for part in parts.values() for path, experts in part.offloaded.items()}
        for path, experts in offloaded.items():
            model.get_submodule(path).register_forward_pre_hook(experts.begin, with_kwargs=True)
        for previous, following in itertools.pairwise(offloaded.values()):
            following.follow(previous)
        return model

    def _check_once(self, runner: Runner, model: Any, precision: Precision, backend: Backend) -> None:
        """Runs a family that the tests don't cover on a few tokens, the first time that a device has it."""
        family = self._architecture.family
        key = (precision, backend.name, backend.device)
        if families.is_verified(family) or key in self._checked:
            return
        with refusing(f"run this {family} model"):
            check_state(runner, model, self.vocab_size, backend.tensor_ops.device, precision is Precision.F32)
        self._checked.add(key)

    def _whole_runner(self, model: Any) -> Runner:
        if self._architecture.encoder_decoder:
            return EncoderDecoderRunner(self._architecture, model)
        return CausalRunner(self._architecture, model)

    def _kv_dtype(self, precision: Precision) -> torch.dtype:
        # A model that isn't split may read the cache directly, and expects its own dtype there.
        if precision is Precision.F32 or self.capabilities.unsplittable:
            return torch.float32
        return torch.float16


def _own_precision(architecture: Architecture, checkpoint: Checkpoint) -> Precision:
    if architecture.mxfp4:  # its levels are unevenly spaced, so q4 would round them a second time
        return Precision.Q8
    largest = max(checkpoint.entries.values(), key=lambda entry: entry.length, default=None)
    return Precision.F32 if largest and largest.dtype == "F32" else Precision.BF16
