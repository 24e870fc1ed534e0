"""Where a checkpoint's linear modules lie in the decoder's fused projections."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from engines.adapters.peft import Shape
from engines.backends.low_rank import strip_weights
from engines.errors import ModelError


@dataclass(frozen=True)
class Site:
    """The outputs of a projection that one module of a checkpoint computes."""

    projection: str  # its name in a stored part
    first: int  # of the projection's outputs
    outputs: int
    inputs: int
    width: int  # all of the projection's outputs


LayerSites = Mapping[str, Site]  # by the module's name within its layer


def locate(sites: Sequence[LayerSites], layer: int, shapes: Mapping[str, Shape]) -> dict[str, Site]:
    """Finds each module's site, or raises ModelError if the base has none of that shape."""
    if layer >= len(sites):
        raise ModelError(f"it is for another base: it adapts layer {layer}, of {len(sites)} here")
    known = sites[layer]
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


def layer_bytes(sites: Sequence[LayerSites], layer: int, shapes: Mapping[str, Shape]) -> int:
    """Returns the memory that those modules take, at 16 bits a weight."""
    ranks = Counter[tuple[str, int]]()
    for name, site in locate(sites, layer, shapes).items():
        ranks[site.projection, site.inputs] += shapes[name].rank
    down = sum(strip_weights(rank, inputs) for (_, inputs), rank in ranks.items())
    return 2 * (down + sum(strip_weights(shape.outputs, shape.rank) for shape in shapes.values()))
