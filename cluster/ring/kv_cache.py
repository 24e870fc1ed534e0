"""The KV that a device holds for one model. It belongs to the node, and can outlive a plan."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from cluster.protocol.frame import Transfer
from cluster.ring.page_contents import PageContents
from cluster.ring.pages import PagePool
from engines.kv_pools import KvPools, StateKind


class PrefixCache:
    """The head's record of which tokens each page and cell holds."""

    def __init__(self, pools: KvPools, kept: Mapping[int, bytes] | None = None) -> None:
        """`kept` has the key of each page of the main pool that some layers hold from an earlier plan."""
        self.pools = {kind: PagePool(pools.size(kind)) for kind in StateKind}
        self.pools[StateKind.PAGED].set_aside(kept or {})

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
    contents: PageContents = field(default_factory=PageContents)
    written_by: str = ""  # the last plan that used it
    prefix_cache: PrefixCache | None = None  # on the head, as that plan left it
