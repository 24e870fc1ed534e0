"""How much a shard's layers keep of the tokens before. The head numbers it, and every stage uses its numbers."""

from dataclasses import dataclass

# A cell holds one recurrent state. A running sequence needs one, and snapshots and draft tokens use the rest.
LEAST_CELLS = 10
PAGES_PER_CELL = 256


@dataclass(frozen=True)
class KvPools:
    pages: int
    window_pages: int = 0  # windowed layers' own pool. Without one, they use `pages` like any other layer.

    @property
    def cells(self) -> int:
        return LEAST_CELLS + self.pages // PAGES_PER_CELL
