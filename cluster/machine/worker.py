"""A device and the one thread that computes on it, so that the event loop never does."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from engines.backends.ops import Ops
from topology.state import Device

T = TypeVar("T")


class Worker:
    def __init__(self, device: Device, ops: Ops) -> None:
        self.device = device
        self.ops = ops
        self._thread = ThreadPoolExecutor(1, f"compute-{device.name}")

    async def run(self, function: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function)
