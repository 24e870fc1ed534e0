"""What frames of each size have cost this ring."""

from dataclasses import dataclass

import numpy as np

from cluster.ring.average import Average

FIRST_SLOPE = 0.06  # of a frame's time for each further row, until a larger one is measured. It errs low.
FORGET_FRAMES = 300  # a size that has gone unused for this long may have been measured at a bad moment
REFRESH_FRAMES = 8  # the table is on each frame's path, and numpy is slow after the weights have flushed it
WARM_UP_FRAMES = 3  # of each size. They fault their pages in, so only the quickest counts.
OUTLIER = 1.3


@dataclass
class _Size:
    shape: float
    samples: int = 0
    last_frame: int = 0


class FrameCosts:
    """A frame's compute time is `level * shape[rows]`.

    The level follows the machine's load and the context's length quickly, so that sizes which were measured
    at different times stay comparable.
    """

    def __init__(self, stages: int, max_in_flight: int) -> None:
        self.link_seconds = Average()  # of a lap, between the stages
        self._slowest_share = Average()  # the slowest stage's, of a frame's compute time
        self._stages = stages
        self._max_in_flight = max_in_flight
        self._level = 1.0
        self._frames = 0
        self._sizes: dict[int, _Size] = {}
        self._laps: list[float] = []
        self._spacings: list[float] = []

    @property
    def known(self) -> bool:
        return bool(self._sizes)

    def add(self, rows: int, head_seconds: float, other_seconds: float) -> None:
        seconds = max(head_seconds + other_seconds, 1e-6)
        self._frames += 1
        self._slowest_share.add(max(head_seconds, other_seconds / max(1, self._stages - 1)) / seconds)
        if rows not in self._sizes:
            self._sizes[rows] = _Size(seconds / self._level)
        size = self._sizes[rows]
        size.samples += 1
        size.last_frame = self._frames

        ratio = seconds / (self._level * size.shape)
        if size.samples <= WARM_UP_FRAMES:
            size.shape *= min(ratio, 1)
        else:
            ratio = min(max(ratio, 1 / OUTLIER), OUTLIER)
            size.shape *= ratio ** (1 / min(size.samples, 24))
            self._level *= ratio**0.1
        if size.samples <= WARM_UP_FRAMES or self._frames % REFRESH_FRAMES == 0:
            oldest = self._frames - FORGET_FRAMES
            self._sizes = {count: each for count, each in self._sizes.items() if each.last_frame > oldest}
            self._laps = []

    def table(self, max_rows: int) -> tuple[list[float], list[float]]:
        """Laps and spacings, as `depth.py` takes them, for up to `max_rows`."""
        if len(self._laps) <= max_rows:
            self._tabulate(max_rows)
        return self._laps[: max_rows + 1], self._spacings[: max_rows + 1]

    def _tabulate(self, max_rows: int) -> None:
        measured = sorted(self._sizes)
        shapes = np.array([self._sizes[rows].shape for rows in measured])
        shapes = np.minimum.accumulate(shapes[::-1])[::-1]  # fewer rows never cost more
        shapes = np.minimum.accumulate(shapes / measured) * measured  # nor do more rows cost more each
        slope = (shapes[-1] - shapes[0]) / (measured[-1] - measured[0]) if len(measured) > 1 else 0

        rows = np.arange(max_rows + 1)
        above_measured = np.maximum(rows - measured[-1], 0) * max(slope, FIRST_SLOPE * shapes[0])
        below_measured = (1 + FIRST_SLOPE) ** np.minimum(rows - measured[0], 0)
        compute = self._level * (np.interp(rows, measured, shapes) * below_measured + above_measured)
        laps = compute + self.link_seconds.value
        self._laps = laps.tolist()
        self._spacings = np.maximum(compute * self._slowest_share.value, laps / self._max_in_flight).tolist()
