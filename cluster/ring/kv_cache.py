"""The KV that a device holds for one model. It belongs to the node, and can outlive a plan."""

from dataclasses import dataclass, field

from cluster.ring.pages import PagePool


@dataclass(eq=False)
class KvCache:
    layers: range
    pages: int
    states: dict[int, object] = field(default_factory=dict)  # each layer's, in the engine's own form
    written_by: str = ""  # the last plan that used it
    pool: PagePool | None = None  # on the head: which tokens that plan left in each page
