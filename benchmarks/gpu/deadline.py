"""A time by which work must end. Each step gets a share of what is left, so the whole keeps to its limit."""

import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Deadline:
    at: float

    @staticmethod
    def after(seconds: float) -> "Deadline":
        return Deadline(time.monotonic() + seconds)

    @property
    def left(self) -> float:
        return max(0.0, self.at - time.monotonic())

    def share(self, fraction: float) -> "Deadline":
        return Deadline.after(fraction * self.left)
