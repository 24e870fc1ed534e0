"""How much a shard's layers keep of the tokens before. The head numbers it, and every stage uses its numbers."""

from dataclasses import dataclass
from enum import IntEnum

# A cell holds one recurrent state. A running sequence needs one, and snapshots and draft tokens use the rest.
LEAST_CELLS = 10
PAGES_PER_CELL = 256


class StateKind(IntEnum):
    """What a layer keeps of the tokens before. Each kind has a pool. Frames carry these numbers."""

    PAGED = 0  # KV for every position
    WINDOWED = 1  # KV of which only the last positions are read
    RECURRENT = 2  # a state of fixed size in each cell


@dataclass(frozen=True)
class KvPools:
    pages: int
    window_pages: int = 0  # windowed layers' own pool. Without one, they use `pages` like any other layer.
    q8: bool = False  # keys and values are held in 8 bits

    @property
    def cells(self) -> int:
        return LEAST_CELLS + self.pages // PAGES_PER_CELL

    def size(self, kind: StateKind) -> int:
        return (self.pages, self.window_pages, self.cells)[kind]

    def pool_of(self, kind: StateKind) -> StateKind:
        """Returns the pool that a layer of that kind uses."""
        return StateKind.PAGED if kind is StateKind.WINDOWED and not self.window_pages else kind
