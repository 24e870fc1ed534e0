"""Which records a stage keeps in the store, and under which keys."""

import hashlib
from collections.abc import Iterable

from cluster.kv_store import LayerMask, mask_of
from cluster.peers.kv_exchange import KEY_BYTES
from engines.capabilities import Capabilities
from engines.kv_pools import KvPools, StateKind
from topology.state import Model


class ContentKeys:
    """A page's key names its tokens and adapters. A content key adds all else that its bytes depend on."""

    def __init__(self, model: Model, backend: str) -> None:
        self._salt = f"{model.weights}\n{model.kv}\n{backend}\n{model.mmproj_revision}".encode(
            errors="replace"
        )

    def of(self, page_key: bytes) -> bytes:
        return hashlib.blake2b(self._salt + page_key, digest_size=KEY_BYTES).digest()


def layers_by_pool(
    layers: Iterable[int], capabilities: Capabilities, pools: KvPools
) -> dict[StateKind, LayerMask]:
    """Sorts a stage's layers by the pool whose numbers they use. Every pool has an item."""
    masks = dict.fromkeys(StateKind, 0)
    for layer in layers:
        kind = capabilities.states[layer]
        if kind is not None:
            masks[pools.pool_of(kind)] |= mask_of([layer])
    return masks
