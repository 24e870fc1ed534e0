"""Words the warning for parts that run on another backend than their device's own."""

import itertools
from collections.abc import Mapping, Sequence

from engines.backends.fallback import Fallback
from engines.interface import HEAD_PART, layer_index


def fallback_warning(model: str, own_backend: str, fallbacks: Mapping[str, Fallback]) -> str:
    """`fallbacks` are by part, and there is at least one."""
    layers = sorted(layer_index(part) for part in fallbacks if part != HEAD_PART)
    parts = ["the head"] if HEAD_PART in fallbacks else []
    if layers:
        parts.append(f"layer {layers[0]}" if len(layers) == 1 else f"layers {_as_ranges(layers)}")
    other = next(iter(fallbacks.values())).backend
    formats = sorted({form for fallback in fallbacks.values() for form in fallback.formats})
    return (
        f"It runs {' and '.join(parts)} of {model} on the {other.name} backend ({other.device}), because "
        f"{own_backend} has no kernel for {', '.join(formats)} weights. That may be slower than planned."
    )


def _as_ranges(numbers: Sequence[int]) -> str:
    """Writes ascending numbers as "0-3, 7"."""
    ranges = []
    for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        ranges.append(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}")
    return ", ".join(ranges)
