"""Where a checkpoint's linear modules lie in the decoder's fused projections."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from engines.adapters.peft import Shape
from engines.backends.low_rank import strip_weights
from engines.errors import ModelError
from engines.native.config import Config


@dataclass(frozen=True)
class Site:
    projection: str  # as `decoder.Layer` names it
    first: int  # of the projection's outputs
    outputs: int
    inputs: int
    width: int  # all of the projection's outputs


def sites(config: Config, layer: int) -> dict[str, Site]:
    """By the module's name within its layer. Some checkpoints, like Phi-3's, are fused already."""
    width = config.width
    mlp = config.mlp_width
    heads = config.heads
    q = heads.queries * heads.dim
    kv = heads.kv * heads.dim
    found = {
        "self_attn.q_proj": Site("qkv", 0, q, width, heads.qkv_width),
        "self_attn.k_proj": Site("qkv", q, kv, width, heads.qkv_width),
        "self_attn.v_proj": Site("qkv", q + kv, kv, width, heads.qkv_width),
        "self_attn.qkv_proj": Site("qkv", 0, heads.qkv_width, width, heads.qkv_width),
        "self_attn.o_proj": Site("attention_out", 0, width, q, width),
    }
    if config.layers[layer].mixture:
        return found
    return found | {
        "mlp.gate_proj": Site("gate_up", 0, mlp, width, 2 * mlp),
        "mlp.up_proj": Site("gate_up", mlp, mlp, width, 2 * mlp),
        "mlp.gate_up_proj": Site("gate_up", 0, 2 * mlp, width, 2 * mlp),
        "mlp.down_proj": Site("down", 0, width, mlp, width),
    }


def locate(config: Config, layer: int, shapes: Mapping[str, Shape]) -> dict[str, Site]:
    """Raises ModelError unless the base has each of those modules, in that shape."""
    if layer >= len(config.layers):
        raise ModelError(f"it is for another base: it adapts layer {layer}, of {len(config.layers)} here")
    known = sites(config, layer)
    for name, shape in shapes.items():
        site = known.get(name)
        if site is None:
            raise ModelError(f"it is for another base: layer {layer} has no {name} here")
        if (shape.outputs, shape.inputs) != (site.outputs, site.inputs):
            raise ModelError(
                f"it is for another base: its {name} in layer {layer} is {shape.outputs} by {shape.inputs}, "
                f"and the model's is {site.outputs} by {site.inputs}"
            )
    return {name: known[name] for name in shapes}


def layer_bytes(config: Config, layer: int, shapes: Mapping[str, Shape]) -> int:
    """In memory, at 16 bits a weight."""
    ranks = Counter[tuple[str, int]]()
    for name, site in locate(config, layer, shapes).items():
        ranks[site.projection, site.inputs] += shapes[name].rank
    down = sum(strip_weights(rank, inputs) for (_, inputs), rank in ranks.items())
    return 2 * (down + sum(strip_weights(shape.outputs, shape.rank) for shape in shapes.values()))
