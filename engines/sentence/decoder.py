"""Embedding models and rerankers that are made from decoders.

The native engine runs their layers, so they are split, chunked and cached like a model that writes text.
Only what the head makes of the last token's row differs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from engines.adapters.peft import Shape
from engines.backends.interface import Backend
from engines.backends.ops import Floats
from engines.batch import Batch
from engines.buffers import HiddenStates
from engines.errors import Declined, ModelError
from engines.formats.checkpoint import Safetensors
from engines.formats.files import Files
from engines.interface import HEAD_PART, Part, Shard
from engines.native.config import read_config
from engines.native.decoder import Decoder
from engines.native.engine import NativeEngine
from engines.native.head import DecoderHead
from engines.native.layer import DecoderLayer
from engines.native.loader import PartWeights
from engines.offload.cache import ExpertCache
from engines.precision import StoragePrecision
from engines.sentence.config import refuse_own_code
from engines.sentence.families import FAMILIES
from engines.sentence.recipe import read_recipe
from engines.sentence.steps import Dense, Step, StepLoader, step_weights


@dataclass(frozen=True, slots=True)
class PoolingHead(DecoderHead):
    reads_logits: bool  # the steps begin with the last token's logits, and not with its hidden state
    steps: Sequence[Step]
    device: torch.device


@dataclass(frozen=True)
class PooledDecoder:
    """The first shard of such a model. The others are plain decoders."""

    decoder: Decoder
    head: PoolingHead
    adapters: None = None

    @property
    def vocab_size(self) -> int:
        return self.decoder.vocab_size

    def forward(self, inputs: Sequence[int] | HiddenStates, batch: Batch) -> HiddenStates:
        return self.decoder.forward(inputs, batch)

    def logits(self, hidden: HiddenStates) -> Floats:
        """Returns each row's embedding or score."""
        rows = self.decoder.logits(hidden) if self.head.reads_logits else self._normed(hidden)
        vectors = torch.from_numpy(rows).to(self.head.device)
        for step in self.head.steps:
            vectors = step(vectors)
        return vectors.cpu().numpy()

    def _normed(self, hidden: HiddenStates) -> Floats:
        ops = self.decoder.ops
        return ops.download_floats(ops.to_f32(self.head.norm(ops.upload(hidden, self.decoder.exact))))


class PooledDecoderEngine(NativeEngine):
    def __init__(self, values: Mapping[str, Any], files: Files) -> None:
        try:
            config = read_config({**values, "architectures": None})
        except Declined as declined:
            raise ModelError(
                f"a sentence model must be an encoder of type {', '.join(FAMILIES)}, or a causal decoder "
                f"that the native engine runs, but {declined}"
            ) from None
        refuse_own_code(values)
        recipe = read_recipe(files)
        if recipe.poolings not in ((), ("lasttoken",)):
            pooling = " and ".join(recipe.poolings)
            raise ModelError(f"it pools by {pooling}, but only lasttoken is implemented for a decoder")
        if recipe.message_format and not recipe.reranks:
            raise ModelError("it embeds texts through its chat template, which is not implemented")
        if max(recipe.score_tokens, default=0) >= config.vocab_size:
            raise ModelError(f"its LogitScore names a token outside the vocabulary of {config.vocab_size}")
        checkpoint = Safetensors(files)
        self._reads_logits = bool(recipe.score_tokens)
        self._steps = recipe.steps
        if recipe.classifies:
            self._steps = (Dense(module="score", outputs=1, bias=False), *recipe.steps)
        self._step_weights = step_weights(self._steps, config.width, checkpoint, files)
        config = replace(
            config,
            max_context=min(config.max_context, recipe.max_tokens or config.max_context),
            tied=config.tied or not self._reads_logits,  # so that it needs no output matrix
            was_on_transformers=False,
        )
        super().__init__(config, checkpoint)
        self.name = "reranker" if recipe.reranks else "sentence-2"
        self.capabilities = replace(self.capabilities, embeds=True, lora=False)

    def lora_bytes(self, layer: int, shapes: Mapping[str, Shape]) -> int:
        raise ModelError("a sentence model takes no adapters")

    def load_part(
        self,
        name: str,
        part: Part,
        precision: StoragePrecision,
        backend: Backend,
        expert_cache: ExpertCache | None = None,
    ) -> DecoderHead | DecoderLayer:
        loaded = super().load_part(name, part, precision, backend, expert_cache)
        if name != HEAD_PART:
            return loaded
        loader = StepLoader(part, self._step_weights, backend.tensor_ops)
        return PoolingHead(
            **{field.name: getattr(loaded, field.name) for field in fields(DecoderHead)},
            reads_logits=self._reads_logits,
            steps=[loader.step(step) for step in self._steps],
            device=backend.tensor_ops.device,
        )

    def shard(self, *arguments: Any, **options: Any) -> Shard:
        shard = super().shard(*arguments, **options)
        if isinstance(shard, Decoder) and isinstance(shard.head, PoolingHead):
            return PooledDecoder(replace(shard, logits_ahead=False), shard.head)
        return shard

    def _list_weights(self, part: str, precision: StoragePrecision) -> PartWeights:
        weights = super()._list_weights(part, precision)
        if part != HEAD_PART or self._reads_logits:
            return weights
        return {name: weight for name, weight in weights.items() if name != "output.0"} | self._step_weights
