"""Which of a device's measured speeds to believe. The caller gives the time.

Another program can only make a reading slower. So a faster one is believed at once, and a slower one only when
many in a row agree.
"""

from topology.state import Speed

SAME = 1.15  # speeds within this factor are the same: a steady figure keeps plans and spare layers steady
DOUBTFUL = 1.3
SLOW_READINGS = 10
SLOW_SECONDS = 180  # the least that those readings span
FIRST_WAIT_SECONDS = 10
SLOW_WAIT_SECONDS = 20
LONGEST_WAIT_SECONDS = 600


class Readings:
    def __init__(self) -> None:
        self.speed = Speed()
        self.wait = float(FIRST_WAIT_SECONDS)  # until the next reading, if the speed is in doubt
        self._best = 0.0
        self._slow: list[tuple[float, Speed]] = []  # those in a row that were below `speed`, with their times

    @property
    def in_doubt(self) -> bool:
        """Whether the device has lately been slower than its figure, or was once much faster."""
        return bool(self._slow) or self._best > DOUBTFUL * self.speed.q4

    def add(self, reading: Speed, now: float) -> None:
        self._best = max(self._best, reading.q4)
        if reading.q4 > self.speed.q4 * SAME:
            self._believe(reading)
        elif reading.q4 >= self.speed.q4 / SAME:
            self._slow.clear()
            self.back_off()
        else:
            self._slow.append((now, reading))
            self.wait = SLOW_WAIT_SECONDS
            if len(self._slow) >= SLOW_READINGS and now - self._slow[0][0] >= SLOW_SECONDS:
                self._believe(max((speed for _, speed in self._slow), key=lambda speed: speed.q4))

    def back_off(self) -> None:
        self.wait = min(2 * self.wait, LONGEST_WAIT_SECONDS)

    def _believe(self, speed: Speed) -> None:
        self.speed = speed
        self.wait = FIRST_WAIT_SECONDS
        self._slow.clear()
