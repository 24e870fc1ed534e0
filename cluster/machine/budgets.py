"""How much of a device's memory a node offers."""

import asyncio
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

from cluster.config.settings import Budget
from cluster.machine.limits import Memory, host_memory, machine_id
from cluster.machine.worker import Worker
from cluster.protocol.errors import SetupError
from engines.backends.devices import canonical_name, read_accelerator
from engines.backends.sizes import TORCH
from topology.sizes import show_bytes
from topology.state import NodeState

log = logging.getLogger(__name__)

# What an automatic budget leaves alone: a share for other programs, and the runtime's own needs.
HOST_SHARE = 0.8
ACCELERATOR_SHARE = 0.9
RUNTIME_BYTES = 256 << 20

POLL_SECONDS = 5
IDLE_POLLS = 5  # by which time the layers of the last plan have been dropped
SAME = 1.1  # budgets within this factor are the same


def read_memory(backend: str, device: str) -> Memory:
    """Call it on the device's thread."""
    host = host_memory()
    if device == "cpu":
        return host
    accelerator = read_accelerator(device, backend)
    if accelerator.uuid is None:
        return Memory(min(accelerator.free, host.free), accelerator.total, host.pool)
    # Only torch's ids are unique in the world. Another backend's may be a PCI address.
    pool = accelerator.uuid if backend == TORCH else f"{machine_id()}-{accelerator.uuid}"
    return Memory(accelerator.free, accelerator.total, pool)


def is_hosts(memory: Memory) -> bool:
    return memory.pool == host_memory().pool


def automatic_budget(memory: Memory) -> int:
    share = HOST_SHARE if is_hosts(memory) else ACCELERATOR_SHARE
    return max(0, int(memory.free * share) - RUNTIME_BYTES)


def fixed_budget(names: Sequence[str], memory: Memory, budgets: Collection[Budget]) -> int | None:
    """Returns what `--memory` gives the device that has these names, if anything."""
    general = [budget for budget in budgets if not budget.device]
    specific = [budget for budget in budgets if budget.device and canonical_name(budget.device) in names]
    if not (general or specific):
        return None
    size = (specific or general)[-1].of(memory.total)
    if size > memory.total:
        raise SetupError(
            f"--memory gives {names[0]} {show_bytes(size)}, but it has only {show_bytes(memory.total)}"
        )
    return size


class BudgetMonitor:
    """Keeps an automatic budget in step with free memory, without disturbing a plan that runs.

    Free memory doesn't say how much of the rest is this node's own. So the budget follows it both ways only
    while nothing is loaded. Otherwise it only grows, and only for a model that is waiting for memory.
    """

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._idle_polls = 0

    async def run(self, nodes: Callable[[], Sequence[NodeState]], on_change: Callable[[], None]) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if await self.review(nodes):
                on_change()

    async def review(self, nodes: Callable[[], Sequence[NodeState]]) -> bool:
        """Says whether it changed the budget."""
        worker = self._worker
        self._idle_polls = 0 if self._is_in_use(nodes()) else self._idle_polls + 1
        is_idle = self._idle_polls >= IDLE_POLLS
        if worker.hang or not (is_idle or any(node.unplaced for node in nodes())):
            return False
        memory = await worker.thread.run(partial(read_memory, worker.backend.name, worker.backend.device))
        budget = automatic_budget(memory)
        old = worker.device.budget
        shrinks = budget * SAME < old and is_idle and not self._is_in_use(nodes())
        if not (budget > old * SAME or shrinks):
            return False
        log.info("Free memory has changed, so %s offers %s", worker.device.name, show_bytes(budget))
        worker.device = replace(worker.device, budget=budget)
        return True

    def _is_in_use(self, nodes: Sequence[NodeState]) -> bool:
        pool = self._worker.device.pool
        return any(device.used for node in nodes for device in node.devices if device.pool == pool)
