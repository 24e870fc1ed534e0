"""Decides which of a model's parts a backend can't run."""

from collections import defaultdict
from collections.abc import Callable

from engines.backends.fallback import Fallback, FallsBack
from engines.backends.interface import Backend
from engines.interface import HEAD_PART, layer_part
from engines.native.config import DecoderConfig
from engines.native.loader import PartWeights


def find_fallbacks(
    config: DecoderConfig, weights_of: Callable[[str], PartWeights], backend: Backend
) -> dict[str, Fallback]:
    """Layers that share state fall together, since a state has the layout of one backend.

    The result doesn't depend on the shard. So a layer and its state suit any later plan, and all nodes with this
    kind of backend store the layer's pages in the same form.
    """
    if not isinstance(backend, FallsBack):
        return {}
    by_owner = defaultdict(list)
    for index, layer in enumerate(config.layers):
        by_owner[layer.state_owner].append(layer_part(index))
    fallbacks: dict[str, Fallback] = {}
    for parts in ([HEAD_PART], *by_owner.values()):
        forms = {weight.form for part in parts for weight in weights_of(part).values() if weight.form}
        lacking = frozenset(form for form in forms if not backend.supports(form))
        if lacking:
            fallbacks |= dict.fromkeys(parts, Fallback(backend.fallback(), lacking))
    return fallbacks
