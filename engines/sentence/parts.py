"""Which of a sentence model's tensors make each part."""

from engines.conversion.source import checkpoint_source
from engines.conversion.weight import Weight, vocabulary_precision
from engines.errors import ModelError
from engines.formats.checkpoint import WEIGHTS, Checkpoint, Safetensors
from engines.formats.files import Files
from engines.interface import HEAD_PART, layer_index
from engines.precision import Precision
from engines.sentence.config import RELATIVE_BUCKETS, EncoderConfig
from engines.sentence.recipe import Dense, Recipe


class _Subfolder:
    """The checkpoint of a Dense module, which has its own folder."""

    def __init__(self, files: Files, folder: str) -> None:
        self._files = files
        self._at = f"{folder}/"
        if self._at + WEIGHTS not in files.sizes:
            raise ModelError(f"there is no {self._at}{WEIGHTS}, and other formats can run code")
        self.sizes = {WEIGHTS: files.sizes[self._at + WEIGHTS]}

    def read(self, name: str, offset: int, length: int, keep: bool = False) -> bytearray:
        return self._files.read(self._at + name, offset, length, keep)


class EncoderParts:
    def __init__(self, config: EncoderConfig, recipe: Recipe, files: Files) -> None:
        self._config = config
        self._recipe = recipe
        self._main = Safetensors(files)
        self._dense = {
            step: Safetensors(_Subfolder(files, step.folder))
            for step in recipe.steps
            if isinstance(step, Dense)
        }
        rooted = f"{config.family.root}embeddings.word_embeddings.weight" in self._main.entries
        self._root = config.family.root if rooted else ""

    @property
    def stored_dtype(self) -> str:
        return self._main.entries[f"{self._root}embeddings.word_embeddings.weight"].dtype

    def of(self, part: str, precision: Precision) -> dict[str, Weight]:
        """Lists the part's weights. It raises ModelError unless each tensor is there, in its shape."""
        return self._head(precision) if part == HEAD_PART else self._layer(layer_index(part), precision)

    def _head(self, precision: Precision) -> dict[str, Weight]:
        config = self._config
        at = f"{self._root}embeddings."
        width = self._config.width

        def table(name: str, rows: int, columns: int, form: Precision = Precision.F32) -> Weight:
            return _weight(self._main, [f"{name}.weight"], (rows, columns), form)

        words = vocabulary_precision(precision)
        weights = {
            "words": table(f"{at}word_embeddings", config.vocab_size, width, words),
            "positions": table(f"{at}position_embeddings", config.positions, width),
            "norm": self._norm(f"{at}LayerNorm"),
        }
        if config.token_types:
            weights["token_types"] = table(f"{at}token_type_embeddings", config.token_types, width)
        if config.family.relative:
            name = f"{self._root}encoder.relative_attention_bias"
            weights["relative"] = table(name, RELATIVE_BUCKETS, config.heads)
        width *= len(self._recipe.poolings)
        for step, checkpoint in self._dense.items():
            weights[step.folder] = _weight(
                checkpoint, ["linear.weight"], (step.outputs, width), Precision.F32
            )
            if step.bias:
                weights[f"{step.folder}_bias"] = _weight(checkpoint, ["linear.bias"], (step.outputs,))
            width = step.outputs
        return weights

    def _layer(self, index: int, precision: Precision) -> dict[str, Weight]:
        family = self._config.family
        width = self._config.width
        mlp = self._config.mlp_width
        at = f"{self._root}{family.layer}.{index}."
        weights = {
            "attention_norm": self._norm(at + family.attention_norm),
            "mlp_norm": self._norm(at + family.mlp_norm),
        }
        for key, names, shape in (
            ("qkv", family.qkv, (width, width)),
            ("attention_out", (family.attention_out,), (width, width)),
            ("up", (family.up,), (mlp, width)),
            ("down", (family.down,), (width, mlp)),
        ):
            weights[key] = _weight(self._main, [f"{at}{name}.weight" for name in names], shape, precision)
            weights[f"{key}_bias"] = _weight(self._main, [f"{at}{name}.bias" for name in names], shape[:1])
        return weights

    def _norm(self, name: str) -> Weight:
        """Joins a norm's weight and its bias, in that order."""
        return _weight(self._main, [f"{name}.weight", f"{name}.bias"], (self._config.width,))


def _weight(
    checkpoint: Checkpoint, names: list[str], shape: tuple[int, ...], form: Precision | None = None
) -> Weight:
    """Joins those tensors, each of that shape, by row."""
    sources = tuple(checkpoint_source(checkpoint, name, shape) for name in names)
    return Weight((sources,), form)
