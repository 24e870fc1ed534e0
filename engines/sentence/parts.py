"""Which of an encoder's tensors make each part."""

from collections.abc import Sequence

from engines.conversion.weight import Weight, vocabulary_precision
from engines.formats.checkpoint import Safetensors
from engines.formats.files import Files
from engines.interface import HEAD_PART, layer_index
from engines.precision import Precision
from engines.sentence.config import RELATIVE_BUCKETS, EncoderConfig
from engines.sentence.steps import StepSpec, joined, norm_weight, step_weights


class EncoderParts:
    def __init__(self, config: EncoderConfig, poolings: int, steps: Sequence[StepSpec], files: Files) -> None:
        self._config = config
        self._main = Safetensors(files)
        self._step_weights = step_weights(steps, config.width * poolings, self._main, files)
        family = config.family
        rooted = f"{family.root}{family.words}.weight" in self._main.entries
        self._root = family.root if rooted else ""

    @property
    def stored_dtype(self) -> str:
        return self._main.entries[f"{self._root}{self._config.family.words}.weight"].dtype

    def of(self, part: str, precision: Precision) -> dict[str, Weight]:
        """Lists the part's weights. It raises ModelError unless each tensor is there, in its shape."""
        return self._head(precision) if part == HEAD_PART else self._layer(layer_index(part), precision)

    def _head(self, precision: Precision) -> dict[str, Weight]:
        config = self._config
        family = config.family
        width = config.width

        def table(name: str, rows: int, columns: int, form: Precision = Precision.F32) -> Weight:
            return joined(self._main, [f"{self._root}{name}.weight"], (rows, columns), form)

        weights = {"words": table(family.words, config.vocab_size, width, vocabulary_precision(precision))}
        if not family.rotary:
            weights["positions"] = table("embeddings.position_embeddings", config.positions, width)
        weights["norm"] = self._norm(self._root + family.embedding_norm)
        if config.token_types:
            weights["token_types"] = table("embeddings.token_type_embeddings", config.token_types, width)
        if family.relative:
            weights["relative"] = table("encoder.relative_attention_bias", RELATIVE_BUCKETS, config.heads)
        if family.final_norm:
            weights["final_norm"] = self._norm(self._root + family.final_norm)
        return weights | self._step_weights

    def _layer(self, index: int, precision: Precision) -> dict[str, Weight]:
        config = self._config
        family = config.family
        width = config.width
        at = f"{self._root}{family.layer}.{index}."
        weights = {}
        if index > 0 or not family.final_norm:  # otherwise the embeddings' norm has just run
            weights["attention_norm"] = self._norm(at + family.attention_norm)
        weights["mlp_norm"] = self._norm(at + family.mlp_norm)
        for key, names, outputs, inputs, bias in (
            ("qkv", family.qkv, 3 * width, width, config.attention_bias),
            ("attention_out", (family.attention_out,), width, width, config.attention_bias),
            ("up", family.up, config.up_width, width, config.mlp_bias),
            ("down", (family.down,), width, config.mlp_width, config.mlp_bias),
        ):
            shape = (outputs // len(names), inputs)
            weights[key] = joined(self._main, [f"{at}{name}.weight" for name in names], shape, precision)
            if bias:
                weights[f"{key}_bias"] = joined(self._main, [f"{at}{name}.bias" for name in names], shape[:1])
        return weights

    def _norm(self, name: str) -> Weight:
        return norm_weight(self._main, name, self._config.width, self._config.norm_bias)
