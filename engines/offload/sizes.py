"""What experts take on a device, for the planner and the cache alike."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ExpertBytes:
    """The sizes of one layer's experts. The default is a layer with no experts."""

    each: int = 0
    count: int = 0
    chosen: int = 0  # by one token
    scratch: int = 0

    @property
    def total(self) -> int:
        return self.each * self.count

    @property
    def unread(self) -> int:
        return self.each * max(0, self.count - self.chosen)

    @property
    def least_cache(self) -> int:
        """The room for one token's experts in this layer, and for those that are read ahead for the next."""
        return self.each * min(self.count, 2 * self.chosen) + self.scratch
