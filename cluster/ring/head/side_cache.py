"""What the scheduler asks of layers that keep their state in a pool of their own, beside the pages.

Such layers can't resume at every page boundary: a recurrent one needs a snapshot, and a windowed one the
pages behind it. So they keep what they need at the places where a later prompt is likely to branch off.
"""

from typing import Protocol

from cluster.protocol.frame import FrameSpan
from cluster.ring.head.sequence import Sequence


class SideCache(Protocol):
    @property
    def slots(self) -> int:
        """The most sequences that it could ever hold at once."""

    def can_resume(self, sequence: Sequence, position: int) -> bool:
        """Says whether it has the sequence's state at that page boundary."""

    def can_admit(self, sequence: Sequence, position: int, may_use_reserve: bool) -> bool:
        """Says whether it has room for the sequence to start there. See `admission.RESERVE`."""

    def admit(self, sequence: Sequence) -> None: ...

    def reserve(self, sequence: Sequence, rows: int) -> int:
        """Finds room for as many of the sequence's next rows as it can, and returns their number."""

    def complete(self, sequence: Sequence, span: FrameSpan) -> FrameSpan:
        """Adds to a span, which is about to leave, where its layers read and write."""

    def record(self, sequence: Sequence) -> None:
        """After a span has returned, caches what it computed, and releases what the sequence has passed."""

    def free(self, sequence: Sequence) -> None: ...
