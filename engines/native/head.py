"""The weights that only the first shard holds: the embedding, the last norm and the output matrix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from engines.backends.ops import Linear, Value
from engines.native.config import DecoderConfig
from engines.native.layer_inputs import TABLE, LayerInputs
from engines.native.loader import Norm, PartLoader, PartWeights
from engines.native.parts import Parts
from engines.native.vocabulary import VocabularyTensors


@dataclass(frozen=True, slots=True)
class DecoderHead:
    embed: Callable[[Sequence[int]], Value]
    norm: Norm
    output: Linear[Value]
    layer_inputs: LayerInputs | None


def head_weights(config: DecoderConfig, decoder: Parts, vocabulary: VocabularyTensors) -> PartWeights:
    tables = Parts(decoder.checkpoint, decoder.precision).for_vocabulary()
    shape = (config.vocab_size, config.width)
    weights = {"norm": decoder.vector(("norm.weight", config.width))}
    weights["embedding.0"] = tables.matrix([[tables.source(vocabulary.embedding, *shape)]])
    if not vocabulary.tied:
        weights["output.0"] = tables.matrix([[tables.source(vocabulary.output, *shape)]])
    if config.layer_inputs:
        weights |= config.layer_inputs.head_weights(decoder)
    return weights


def lookup_tables(head: PartWeights) -> list[str]:
    """Names the matrices of which a token reads only its own row. A tied embedding is the output matrix too."""
    tables = [TABLE, "embedding.0"] if "output.0" in head else [TABLE]
    return [name for name in tables if name in head]


def load_head(config: DecoderConfig, loader: PartLoader, exact: bool) -> DecoderHead:
    return DecoderHead(
        embed=loader.ops.embedding(loader.matrix("embedding.0"), config.embedding_scale, exact),
        norm=loader.norm("norm"),
        output=loader.linear("output" if "output.0" in loader.weights else "embedding"),
        layer_inputs=config.layer_inputs.load_head(loader, exact) if config.layer_inputs else None,
    )
