"""Sums up how a group would divide a native model, for the planner."""

from collections import Counter

from engines.backends.sizes import CORE
from engines.groups import Division, Portion, Share
from engines.interface import layer_part
from engines.native.attention import AttentionSpec
from engines.native.cuts import EXPERT_STACKS, layer_cuts, mlp_blocks
from engines.native.engine import NativeEngine
from engines.precision import Precision

_Kind = tuple[int, bool, int]  # a portion's units, whether it has state, and its chosen experts
_PAIR = Share((1, 1), 0)  # units and gathered widths are the same in any group


def divide(engine: NativeEngine) -> Division:
    config = engine.config
    if config.unsplittable:
        return Division(refusal=config.unsplittable)
    sizes = Counter[_Kind]()
    reads = Counter[_Kind]()
    gathered: list[int] = []
    for index, layer in enumerate(config.layers):
        cuts = layer_cuts(layer, _PAIR).linears
        _, routed = mlp_blocks(layer.mlp)
        by_heads = isinstance(layer.mixer, AttentionSpec)
        for key, weight in engine.weights(layer_part(index), Precision.Q8).items():
            name = key.partition(".")[0]
            size = weight.size(CORE)
            read = size
            if routed and key in EXPERT_STACKS:
                kind = (routed.mixture.experts, False, routed.mixture.chosen)
                read = size * routed.mixture.chosen // routed.mixture.experts
            elif name in cuts:
                kind = (cuts[name].units, by_heads and name == "qkv", 0)
            else:
                kind = (0, not by_heads, 0)
            sizes[kind] += size
            reads[kind] += read
        for cut in cuts.values():
            gathered += [sum(widths) for widths in (cut.input_widths, cut.output_widths) if widths]
        if routed:
            gathered.append(routed.mixture.chosen * layer.width)

    portions = []
    for kind, size in sorted(sizes.items()):
        units, has_state, chosen = kind
        portions.append(Portion(units, size / sizes.total(), reads[kind] / reads.total(), has_state, chosen))
    return Division(
        portions=tuple(portions),
        exchanges=len(gathered) / engine.layers,
        values=sum(gathered) / engine.layers,
        vocabulary=config.vocab_size,
    )
