"""A moving average of recent samples."""

SAMPLES = 32


class Average:
    def __init__(self) -> None:
        self.value = 0.0  # until the first sample
        self._count = 0

    def add(self, sample: float) -> None:
        self._count = min(self._count + 1, SAMPLES)
        self.value += (sample - self.value) / self._count
