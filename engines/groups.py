"""What the members of a group have in common with the cluster: their shares, and the way that they swap bytes."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Share:
    """One member's place in a group. The first member is the leader."""

    sizes: tuple[int, ...]  # of every member's share, in any unit
    rank: int

    def __post_init__(self) -> None:
        if not 0 <= self.rank < len(self.sizes) or min(self.sizes) < 1:
            raise ValueError(f"there is no member {self.rank} in a group with the shares {self.sizes}")

    def ranges(self, count: int) -> list[range]:
        """Divides so many things among the members. Each gets at least one, for as long as there are any."""
        members = len(self.sizes)
        total = sum(self.sizes)
        bounds = [0]
        for rank, so_far in enumerate(itertools.accumulate(self.sizes)):
            nearest = (2 * count * so_far + total) // (2 * total)
            leaving_one_each = count - (members - 1 - rank)
            bounds.append(min(count, max(bounds[-1] + 1, min(nearest, leaving_one_each))))
        return [range(start, stop) for start, stop in itertools.pairwise(bounds)]


class Exchange(Protocol):
    """A member's connections to the others. All members make the same calls in the same order, and wait."""

    def gather(self, own: bytes, sizes: Sequence[int]) -> bytearray:
        """Sends this member's bytes to all others. Returns every member's, which have those sizes, in order."""

    def collect(self, own: bytes, sizes: Sequence[int]) -> bytearray:
        """Like `gather` on the leader. Any other member only sends to the leader, and gets nothing."""


@dataclass(frozen=True)
class Portion:
    """Weights that a group divides in the same way."""

    units: int  # the heads, panels or experts that are dealt out; 0 if each member holds them whole
    weights: float  # as a fraction of all the layers' weights
    read: float  # as a fraction of those that one token reads
    has_state: bool  # KV or a recurrent state is divided with them
    chosen: int  # of experts, how many one token reads; else 0


@dataclass(frozen=True)
class Division:
    """How a group would divide a model, or why none can."""

    refusal: str = ""
    portions: tuple[Portion, ...] = ()
    exchanges: float = 0  # in an average layer
    values: float = 0  # that those gather for one row
    vocabulary: int = 0
