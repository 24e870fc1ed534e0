"""Sizes, converts and loads a sentence model."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import functional

from engines.backends.ops import Ops
from engines.capabilities import Capabilities
from engines.errors import ModelError
from engines.formats.checkpoint import Files
from engines.formats.matrix import Matrix
from engines.formats.pieces import whole
from engines.interface import HEAD_PART, Footprint, Part, Shard, layer_part, shard_parts
from engines.native.weights import convert
from engines.offload.cache import ExpertCache
from engines.precision import Precision, StoragePrecision
from engines.sentence.config import FAMILIES, Config, read_config
from engines.sentence.encoder import QUERY_ROWS, Encoder, Layer, Step, Tables
from engines.sentence.parts import Parts, Piece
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
        self._config = config = read_config(values)
        if MODULES not in files.sizes and "For" in str(kinds := values.get("architectures")):
            raise ModelError(f"its architecture is {kinds}, which neither writes text nor embeds sentences")
        self._parts = Parts(config, self._recipe, files)
        for part in shard_parts(range(config.layers)):
            self._parts.of(part, Precision.F32)
        self.layers = config.layers
        self.vocab_size = config.vocab_size
        self.max_context = min(config.max_tokens, self._recipe.max_tokens or config.max_tokens)
        self.own_precision = Precision.F32 if self._parts.stored_dtype == "F32" else Precision.BF16

    def footprint(self, precision: StoragePrecision, rows: int, on_core: bool) -> Footprint:
        config = self._config
        context = self.max_context
        head, layer = (
            sum(piece.weight.size(on_core) for piece in self._parts.of(part, Precision(precision)).values())
            for part in shard_parts(range(1))
        )
        # A frame's last text may overrun it by a whole context.
        activations = 8 * (rows + context) * (6 * config.width + 2 * config.mlp_width)
        scores = 12 * config.heads * min(context, QUERY_ROWS) * context
        return Footprint(layer=layer, head=head, page=0, working=activations + scores, layer_read=layer)

    def convert(self, part: str, precision: StoragePrecision) -> Part:
        pieces = self._parts.of(part, Precision(precision))
        return {key: whole(convert(piece.weight, piece.checkpoint)) for key, piece in pieces.items()}

    def load(
        self,
        layers: range,
        read: Callable[[str], Part],
        precision: StoragePrecision,
        pages: int,
        ops: Ops,
        cache: ExpertCache | None = None,
    ) -> Shard:
        if layers != range(self.layers):
            raise ModelError(f"it can't be split: {self.capabilities.unsplittable}")

        def assembly(part: str) -> _Assembly:
            return _Assembly(self._config, read(part), self._parts.of(part, Precision(precision)), ops)

        head = assembly(HEAD_PART)
        return Encoder(
            config=self._config,
            device=ops.device,
            tables=head.tables(),
            layers=[assembly(layer_part(index)).layer() for index in layers],
            poolings=self._recipe.poolings,
            steps=[head.step(step) for step in self._recipe.steps],
        )


class _Assembly:
    """Makes the encoder's pieces from one stored part, on a device."""

    def __init__(self, config: Config, part: Part, pieces: dict[str, Piece], ops: Ops) -> None:
        self._config = config
        self._part = part
        self._pieces = pieces
        self._ops = ops

    def tables(self) -> Tables:
        token_type = torch.zeros(self._config.width)
        relative = None
        if "token_types" in self._pieces:
            token_type = self._matrix("token_types").rows(torch.tensor([0]))
        if "relative" in self._pieces:
            table = self._matrix("relative")
            relative = table.rows(torch.arange(table.outputs)).T.to(self._ops.device)
        return Tables(
            self._matrix("words"), self._matrix("positions"), token_type, relative, self._norm("norm")
        )

    def layer(self) -> Layer:
        linears = {key: self._linear(key) for key in ("qkv", "attention_out", "up", "down")}
        return Layer(attention_norm=self._norm("attention_norm"), mlp_norm=self._norm("mlp_norm"), **linears)

    def step(self, step: Dense | Normalize) -> Step:
        if isinstance(step, Normalize):
            return functional.normalize
        linear = self._linear(step.folder)
        return lambda x: step.activation(linear(x))

    def _matrix(self, key: str) -> Matrix:
        weight = self._pieces[key].weight
        assert weight.form is not None
        return Matrix(weight.form, weight.outputs, weight.inputs, self._part[key])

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
