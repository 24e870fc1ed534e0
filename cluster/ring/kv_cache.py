"""The KV that a device holds for one model. It belongs to the node, and can outlive a plan."""

from dataclasses import dataclass, field

from cluster.protocol.frame import Transfer
from cluster.ring.pages import PagePool
from engines.kv_pools import KvPools, StateKind


class PrefixCache:
    """The head's record of which tokens each page and cell holds."""

    def __init__(self, pools: KvPools) -> None:
        self.pools = {kind: PagePool(pools.size(kind)) for kind in StateKind}

    def release_all(self) -> None:
        for pool in self.pools.values():
            pool.release_all()

    @property
    def has_pages_to_store(self) -> bool:
        return any(pool.to_store for pool in self.pools.values())

    def take_pages_to_store(self) -> tuple[Transfer, ...]:
        transfers = []
        for kind, pool in self.pools.items():
            transfers += [Transfer(kind, page, key) for key, page in pool.to_store.items()]
            pool.to_store.clear()
        return tuple(transfers)


@dataclass(eq=False)
class KvCache:
    layers: range = range(0)
    pools: KvPools = field(default_factory=lambda: KvPools(0))
    states: dict[int, object] = field(default_factory=dict)  # each layer's, in the engine's own form
    written_by: str = ""  # the last plan that used it
    prefix_cache: PrefixCache | None = None  # on the head, as that plan left it
