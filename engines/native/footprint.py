"""Adds up the memory that a native model takes, layer by layer."""

from collections.abc import Sequence

from engines.backends.sizes import CORE
from engines.interface import LOGIT_ROWS, Footprint, LayerFootprint
from engines.native.config import DecoderConfig
from engines.native.head import lookup_tables
from engines.native.loader import PartWeights


def footprint_of(
    config: DecoderConfig,
    head: PartWeights,
    layers: Sequence[PartWeights],
    *,
    rows: int,
    exact: bool,
    backend: str,
) -> Footprint:
    footprints = []
    working = 0
    least_working = 0
    least_cache = 0
    for layer, weights in zip(config.layers, layers, strict=True):
        size = _bytes(weights, backend)
        mixer = layer.mixer.cost(config.max_context, exact, backend)
        experts = layer.mlp.expert_bytes(weights, backend)
        footprints.append(
            LayerFootprint(
                weights=size,
                page=mixer.page,
                state=mixer.state,
                read=size - experts.unread,
                experts=experts.total,
                window=layer.mixer.window,
                q8_page=mixer.q8_page,
            )
        )
        # The activations as f32, and as much again for the allocator and for frames in flight.
        activations = 8 * rows * layer.activations
        working = max(working, activations + mixer.scratch)
        least_working = max(least_working, activations + layer.mixer.cost(1, exact, backend).scratch)
        least_cache = max(least_cache, experts.least_cache)

    head_bytes = _bytes(head, backend)
    unread_tables = sum(head[name].size(backend) for name in lookup_tables(head))
    logits = 4 * min(rows, LOGIT_ROWS) * config.vocab_size
    return Footprint(
        layers=tuple(footprints),
        # Other backends read a token's row from the mapped file, and put no table on the device.
        head=head_bytes if backend == CORE else head_bytes - unread_tables,
        head_read=head_bytes - unread_tables,
        working=working + logits,
        least_cache=least_cache,
        context_working=working - least_working,
    )


def _bytes(weights: PartWeights, backend: str) -> int:
    return sum(weight.size(backend) for weight in weights.values())
