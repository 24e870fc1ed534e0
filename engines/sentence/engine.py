"""Sizes, converts and loads a sentence model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from engines.adapters.peft import Shape
from engines.backends.interface import Backend, TensorOps
from engines.capabilities import Capabilities
from engines.conversion.convert import convert
from engines.conversion.weight import Weight
from engines.errors import ModelError
from engines.formats.files import Files
from engines.formats.matrix import Matrix
from engines.formats.pieces import Pieces
from engines.interface import HEAD_PART, Footprint, LayerFootprint, Part, Shard, layer_part, shard_parts
from engines.kv_pools import KvPools
from engines.offload.cache import ExpertCache
from engines.precision import Precision, StoragePrecision
from engines.sentence.config import FAMILIES, EncoderConfig, read_config
from engines.sentence.encoder import QUERY_ROWS, Encoder, EncoderHead, EncoderLayer, Step, Tables
from engines.sentence.parts import EncoderParts
from engines.sentence.recipe import MODULES, Dense, Normalize, read_recipe


def is_sentence_model(config: Mapping[str, Any], files: Files) -> bool:
    encoder = str(config.get("model_type")) in FAMILIES and not config.get("is_decoder")
    return encoder or MODULES in files.sizes


class SentenceEngine:
    name = "sentence"
    capabilities = Capabilities(
        embeds=True, whole_prompt=True, paged=False, unsplittable="a sentence model reads each text whole"
    )

    def __init__(self, values: Mapping[str, Any], files: Files) -> None:
        self._recipe = read_recipe(files)
        config = read_config(values)
        self._config = config
        kinds = values.get("architectures")
        if MODULES not in files.sizes and "For" in str(kinds):
            raise ModelError(f"its architecture is {kinds}, which neither writes text nor embeds sentences")
        self._parts = EncoderParts(config, self._recipe, files)
        for part in shard_parts(range(config.layers)):  # this checks each tensor's name and shape
            self._parts.of(part, Precision.F32)
        self.layers = config.layers
        self.vocab_size = config.vocab_size
        self.max_context = min(config.max_tokens, self._recipe.max_tokens or config.max_tokens)
        self.own_precision = Precision.F32 if self._parts.stored_dtype == "F32" else Precision.BF16

    def footprint(self, precision: StoragePrecision, rows: int, backend: str) -> Footprint:
        config = self._config
        context = self.max_context
        layer = self._part_bytes(layer_part(0), Precision(precision), backend)
        # A frame's last text may overrun it by a whole context.
        activations = 8 * (rows + context) * (6 * config.width + 2 * config.mlp_width)
        scores = 12 * config.heads * min(context, QUERY_ROWS) * context
        return Footprint(
            layers=(LayerFootprint(weights=layer, page=0, state=0, read=layer, experts=0),) * self.layers,
            head=self._part_bytes(HEAD_PART, Precision(precision), backend),
            head_read=0,
            working=activations + scores,
            least_cache=0,
        )

    def stored_name(self, part: str) -> str:
        return part

    def convert(self, part: str, precision: StoragePrecision) -> dict[str, Tensor | Pieces]:
        return {key: convert(weight) for key, weight in self._parts.of(part, Precision(precision)).items()}

    def lora_bytes(self, layer: int, shapes: Mapping[str, Shape]) -> int:
        raise ModelError("a sentence model takes no adapters")

    def load_part(
        self,
        name: str,
        part: Part,
        precision: StoragePrecision,
        backend: Backend,
        expert_cache: ExpertCache | None = None,
    ) -> EncoderHead | EncoderLayer:
        weights = self._parts.of(name, Precision(precision))
        loader = _EncoderPartLoader(self._config, part, weights, backend.tensor_ops)
        if name == HEAD_PART:
            return EncoderHead(loader.tables(), [loader.step(step) for step in self._recipe.steps])
        return loader.layer()

    def new_state(self, layer: int, precision: StoragePrecision, pools: KvPools, backend: Backend) -> None:
        """Allocates nothing: an encoder keeps nothing between batches."""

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
        if layers != range(self.layers):
            raise ModelError(f"it can't be split: {self.capabilities.unsplittable}")
        return Encoder(
            config=self._config,
            device=backend.tensor_ops.device,
            head=parts[HEAD_PART],
            layers=[parts[layer_part(index)] for index in layers],
            poolings=self._recipe.poolings,
        )

    def _part_bytes(self, part: str, precision: Precision, backend: str) -> int:
        return sum(weight.size(backend) for weight in self._parts.of(part, precision).values())


class _EncoderPartLoader:
    """Makes the encoder's pieces from one stored part, on a device."""

    def __init__(self, config: EncoderConfig, part: Part, weights: dict[str, Weight], ops: TensorOps) -> None:
        self._config = config
        self._part = part
        self._weights = weights
        self._ops = ops

    def tables(self) -> Tables:
        token_type = torch.zeros(self._config.width)
        relative = None
        if "token_types" in self._weights:
            token_type = self._matrix("token_types").rows(torch.tensor([0]))
        if "relative" in self._weights:
            table = self._matrix("relative")
            relative = table.rows(torch.arange(table.outputs)).T.to(self._ops.device)
        return Tables(
            words=self._matrix("words"),
            positions=self._matrix("positions"),
            token_type=token_type,
            relative=relative,
            norm=self._norm("norm"),
        )

    def layer(self) -> EncoderLayer:
        linears = {key: self._linear(key) for key in ("qkv", "attention_out", "up", "down")}
        return EncoderLayer(
            attention_norm=self._norm("attention_norm"), mlp_norm=self._norm("mlp_norm"), **linears
        )

    def step(self, step: Dense | Normalize) -> Step:
        if isinstance(step, Normalize):
            return functional.normalize
        linear = self._linear(step.folder)
        return lambda x: step.activation(linear(x))

    def _matrix(self, key: str) -> Matrix:
        (matrix,) = self._weights[key].matrices(self._part[key])
        return matrix

    def _linear(self, key: str) -> Step:
        matrix = self._matrix(key)
        ops = self._ops
        multiply = ops.linear(matrix)
        dtype = ops.activation_dtype(matrix.precision is Precision.F32)
        bias = self._part.get(f"{key}_bias", torch.zeros(matrix.outputs)).to(ops.device)
        return lambda x: multiply(x.to(dtype).contiguous()).float().add_(bias)

    def _norm(self, key: str) -> Step:
        weight, bias = self._part[key].to(self._ops.device).chunk(2)
        epsilon = self._config.norm_epsilon
        return lambda x: functional.layer_norm(x, weight.shape, weight, bias, epsilon)
