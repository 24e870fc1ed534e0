"""A link's round trip, from the times of its heartbeats."""

WINDOW_SECONDS = 16
# The figure moves only by more than both of these, so that plans and spare layers don't follow noise.
SAME_FACTOR = 1.2
SAME_SECONDS = 0.0002


class RoundTrip:
    def __init__(self) -> None:
        self.seconds = 0.0  # until the first sample
        # The least sample of each second, since a burst of news brings many at a busy moment.
        self._least: dict[int, float] = {}

    def add(self, sample: float, now: float) -> None:
        """Takes a sample. The figure is the lower quartile, since a busy end only ever adds time."""
        second = int(now)
        self._least = {at: least for at, least in self._least.items() if at > second - WINDOW_SECONDS}
        self._least[second] = min(sample, self._least.get(second, sample))
        usual = sorted(self._least.values())[(len(self._least) - 1) // 4]
        low, high = sorted((usual, self.seconds))
        if not self.seconds or high > max(low * SAME_FACTOR, low + SAME_SECONDS):
            self.seconds = usual
