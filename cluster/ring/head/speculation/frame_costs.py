"""What frames of each size have cost this ring."""

from dataclasses import dataclass

import numpy as np

from cluster.ring.average import Average

FIRST_SLOPE = 0.06  # of a frame's time for each further row, until a larger one is measured. It errs low.
FORGET_FRAMES = 300  # a size that has gone unused for this long may have been measured at a bad moment
REFRESH_FRAMES = 8  # the table is on each frame's path, and numpy is slow after the weights have flushed it
OUTLIER = 1.3


@dataclass
class _Size:
    shape: float
    count: int
    last: int


class Pace:
    """A frame's compute time is `level * shape[rows]`. The level follows the machine's load and the
    context's length quickly, so that sizes which were measured at different times stay comparable."""

    def __init__(self, stages: int, frames: int) -> None:
        """`frames` may be in flight at once."""
        self.link = Average()  # a lap's seconds between the stages
        self._slowest = Average()  # the slowest stage's share of a frame's compute time
        self._stages = stages
        self._frames = frames
        self._level = 1.0
        self._added = 0
        self._sizes: dict[int, _Size] = {}
        self._costs: tuple[list[float], list[float]] = [], []  # as of a recent frame

    @property
    def known(self) -> bool:
        return bool(self._sizes)

    def add(self, rows: int, head: float, others: float) -> None:
        seconds = max(head + others, 1e-6)
        self._added = self._added + 1
        self._slowest.add(max(head, others / max(1, self._stages - 1)) / seconds)
        size = self._sizes.setdefault(rows, _Size(seconds / self._level, 0, 0))
        size.count = size.count + 1
        size.last = self._added
        ratio = seconds / (self._level * size.shape)
        if size.count <= 3 or self._added % REFRESH_FRAMES == 0:
            self._costs = [], []
        if size.count <= 3:  # the first frames fault their pages in
            size.shape *= min(ratio, 1)
        else:
            ratio = min(max(ratio, 1 / OUTLIER), OUTLIER)
            size.shape *= ratio ** (1 / min(size.count, 24))
            self._level *= ratio**0.1
        self._sizes = {r: s for r, s in self._sizes.items() if s.last > self._added - FORGET_FRAMES}

    def costs(self, most: int) -> tuple[list[float], list[float]]:
        """Indexed by rows, up to `most`: a frame's seconds round the ring, and until the next can follow it."""
        if len(self._costs[0]) <= most:
            self._costs = self._tabulate(most)
        return self._costs[0][: most + 1], self._costs[1][: most + 1]

    def _tabulate(self, most: int) -> tuple[list[float], list[float]]:
        rows = sorted(self._sizes)
        shapes = np.array([self._sizes[r].shape for r in rows])
        shapes = np.minimum.accumulate(shapes[::-1])[::-1]  # fewer rows never cost more
        shapes = np.minimum.accumulate(shapes / rows) * rows  # nor do more rows cost more each
        slope = (shapes[-1] - shapes[0]) / (rows[-1] - rows[0]) if len(rows) > 1 else 0
        asked = np.arange(most + 1)
        outside = np.maximum(asked - rows[-1], 0) * max(slope, FIRST_SLOPE * shapes[0])
        below = (1 + FIRST_SLOPE) ** np.minimum(asked - rows[0], 0)
        work = self._level * (np.interp(asked, rows, shapes) * below + outside)
        laps = work + self.link.value
        return laps.tolist(), np.maximum(work * self._slowest.value, laps / self._frames).tolist()
