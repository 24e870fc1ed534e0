"""Remembers what a token has really taken under the plans that this node has headed."""

import asyncio
import statistics
from collections import deque
from collections.abc import Callable, Sequence

from topology.corrections import layout_key
from topology.state import DeploymentStatus, LapTime

POLL_SECONDS = 1
SHORT_PAGES = 32  # a prediction is for a short context
LEAST_SAMPLES = 3
MOST_SAMPLES = 15
MOST_LAYOUTS = 16
SAME = 1.05


class LapTimes:
    def __init__(self, own_deployments: Callable[[], Sequence[DeploymentStatus]]) -> None:
        self._own_deployments = own_deployments
        self._samples: dict[str, deque[float]] = {}  # by layout, the latest last
        self._seconds: dict[str, float] = {}

    def published(self) -> tuple[LapTime, ...]:
        return tuple(LapTime(layout, seconds) for layout, seconds in self._seconds.items())

    async def run(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            running = self._own_deployments()
            if sum(status.active_requests for status in running) == 1:
                for status in running:
                    self.sample(status)

    def sample(self, status: DeploymentStatus) -> None:
        """Takes the lap of a short answer that runs alone. The median is published, and moves only in steps."""
        if status.active_requests != 1 or status.pages_used > SHORT_PAGES or not status.lap_seconds:
            return
        layout = layout_key(status.plan)
        samples = self._samples.pop(layout, None) or deque(maxlen=MOST_SAMPLES)
        self._samples[layout] = samples
        if status.lap_seconds not in samples:
            samples.append(status.lap_seconds)
        median = statistics.median(samples)
        known = self._seconds.get(layout, 0)
        if len(samples) >= LEAST_SAMPLES and not known / SAME <= median <= known * SAME:
            self._seconds[layout] = median
        if len(self._samples) > MOST_LAYOUTS:
            oldest = next(iter(self._samples))
            del self._samples[oldest]
            self._seconds.pop(oldest, None)
