"""Which of a checkpoint's tensors make each part."""

import itertools

from engines.backends.ops import Mixture
from engines.conversion.source import WeightSource, checkpoint_source
from engines.conversion.weight import Weight, vocabulary_precision
from engines.formats.checkpoint import Checkpoint
from engines.formats.ggml import GGML_FORMATS
from engines.native.config import DecoderConfig
from engines.native.vocabulary import VocabularyTensors, decoder_root
from engines.precision import AS_STORED, Format, Precision, StoragePrecision

# How a GGUF's tensor of each type is held. A type without a kernel becomes q8.
_HELD_AS: dict[str, Format] = {
    "F32": Precision.F32,
    "F16": Precision.BF16,
    "BF16": Precision.BF16,
    **GGML_FORMATS,
}


class Parts:
    """Lists each part's weights. It raises ModelError unless their tensors are there, in their shapes.

    A matrix is stored under `name.0` and, where a GGUF mixes types in it, under `name.1` and so on.
    """

    def __init__(self, config: DecoderConfig, checkpoint: Checkpoint, precision: StoragePrecision) -> None:
        self._config = config
        self._checkpoint = checkpoint
        self._precision = precision
        self._root = decoder_root(checkpoint)

    def head(self, vocabulary: VocabularyTensors) -> dict[str, Weight]:
        config = self._config
        precision = self._precision
        if isinstance(precision, Precision):
            precision = vocabulary_precision(precision)
        shape = (config.vocab_size, config.width)
        weights = {"norm": self._vector((f"{self._root}norm.weight", config.width))}
        weights["embedding.0"] = self._matrix([[self._source(vocabulary.embedding, *shape)]], precision)
        if not vocabulary.tied:
            weights["output.0"] = self._matrix([[self._source(vocabulary.output, *shape)]], precision)
        return weights

    def layer(self, index: int) -> dict[str, Weight]:
        config = self._config
        at = f"{self._root}layers.{index}."
        width = config.width
        mlp = config.mlp_width
        heads = config.heads
        q = heads.queries * heads.dim
        kv = heads.kv * heads.dim

        norms = {"attention_norm": "input", "mlp_norm": "post_attention"}
        if config.family.post_norms:
            norms |= {
                "attention_out_norm": "post_attention",
                "mlp_norm": "pre_feedforward",
                "mlp_out_norm": "post_feedforward",
            }
        weights = {
            name: self._vector((f"{at}{stored}_layernorm.weight", width)) for name, stored in norms.items()
        }
        if config.family.head_norms:
            weights["head_norms"] = self._vector(
                *((f"{at}self_attn.{x}_norm.weight", heads.dim) for x in "qk")
            )

        qkv_bias = config.attention_bias or config.family.qkv_bias
        weights |= self._linear("qkv", f"{at}self_attn.", {"q": q, "k": kv, "v": kv}, width, qkv_bias)
        weights |= self._linear("attention_out", f"{at}self_attn.", {"o": width}, q, config.attention_bias)
        mixture = config.layers[index].mixture
        if mixture:
            return weights | self._experts(at, mixture)
        weights |= self._linear("gate_up", f"{at}mlp.", {"gate": mlp, "up": mlp}, width, config.mlp_bias)
        return weights | self._linear("down", f"{at}mlp.", {"down": width}, mlp, config.mlp_bias)

    def _linear(self, name: str, at: str, rows: dict[str, int], inputs: int, bias: bool) -> dict[str, Weight]:
        if self._has(f"{at}{name}_proj.weight"):  # already fused
            rows = {name: sum(rows.values())}
        sources = [self._source(f"{at}{part}_proj.weight", count, inputs) for part, count in rows.items()]
        runs = [sources]
        if self._precision == AS_STORED:
            runs = [list(run) for _, run in itertools.groupby(sources, self._dtype)]
        weights = {f"{name}.{index}": self._matrix([run], self._precision) for index, run in enumerate(runs)}
        if bias:
            weights[f"{name}_bias"] = self._vector(
                *((f"{at}{part}_proj.bias", count) for part, count in rows.items())
            )
        return weights

    def _experts(self, at: str, mixture: Mixture) -> dict[str, Weight]:
        width = self._config.width
        mlp = mixture.mlp_width
        each = range(mixture.experts)
        at += "mlp." if self._has(f"{at}mlp.gate.weight") else "block_sparse_moe."
        router = next((n for n in ("router.layer", "router") if self._has(f"{at}{n}.weight")), "gate")
        stacks = [
            ("input_linear.weight", "output_linear.weight"),
            ("experts.gate_up_proj", "experts.down_proj"),
        ]
        stack = next((names for names in stacks if self._has(at + names[0])), None)
        if stack:
            gate_ups = [[self._source(at + stack[0], len(each), 2 * mlp, width)]]
            downs = [[self._source(at + stack[1], len(each), width, mlp)]]
        else:
            numbered = self._has(f"{at}experts.0.w1.weight")
            both = ("w1", "w3") if numbered else ("gate_proj", "up_proj")
            down = "w2" if numbered else "down_proj"
            gate_ups = [[self._source(f"{at}experts.{e}.{n}.weight", mlp, width) for n in both] for e in each]
            downs = [[self._source(f"{at}experts.{e}.{down}.weight", width, mlp)] for e in each]
        return {
            # A router is small, and a rounding error in it changes which experts run.
            "router.0": self._matrix(
                [[self._source(f"{at}{router}.weight", len(each), width)]], Precision.F32
            ),
            "gate_up.0": self._matrix(gate_ups, self._precision),
            "down.0": self._matrix(downs, self._precision),
        }

    def _has(self, name: str) -> bool:
        return name in self._checkpoint.entries

    def _dtype(self, source: WeightSource) -> str:
        return self._checkpoint.entries[source.name].dtype

    def _source(self, name: str, *shape: int) -> WeightSource:
        return checkpoint_source(self._checkpoint, name, shape)

    def _vector(self, *pieces: tuple[str, int]) -> Weight:
        return Weight((tuple(self._source(*piece) for piece in pieces),))

    def _matrix(self, groups: list[list[WeightSource]], precision: StoragePrecision) -> Weight:
        dtypes = {self._dtype(source) for sources in groups for source in sources}
        dtype = dtypes.pop() if len(dtypes) == 1 else "mixed"
        form = precision if isinstance(precision, Precision) else _HELD_AS.get(dtype, Precision.Q8)
        verbatim = GGML_FORMATS.get(dtype) is form
        if verbatim:
            groups = [[self._raw(source) for source in sources] for sources in groups]
        return Weight(tuple(map(tuple, groups)), form, verbatim=verbatim)

    def _raw(self, source: WeightSource) -> WeightSource:
        return checkpoint_source(self._checkpoint, source.name, source.shape, raw=True)
