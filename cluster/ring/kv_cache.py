"""The KV that a device holds for one model. It belongs to the node, and can outlive a plan."""

from dataclasses import dataclass, field

from cluster.ring.pages import PagePool
from engines.kv_pools import KvPools


class PrefixCache:
    """The head's record of which tokens each page and cell holds."""

    def __init__(self, pools: KvPools) -> None:
        self.pages = PagePool(pools.pages)
        self.window_pages = PagePool(pools.window_pages)
        self.cells = PagePool(pools.cells)

    def release_all(self) -> None:
        for pool in (self.pages, self.window_pages, self.cells):
            pool.release_all()


@dataclass(eq=False)
class KvCache:
    layers: range = range(0)
    pools: KvPools = field(default_factory=lambda: KvPools(0))
    states: dict[int, object] = field(default_factory=dict)  # each layer's, in the engine's own form
    written_by: str = ""  # the last plan that used it
    prefix_cache: PrefixCache | None = None  # on the head, as that plan left it
