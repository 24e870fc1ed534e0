"""Checks each backend on each of its devices against the oracle, in a child process."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from benchmarks.gpu.deadline import Deadline
from cluster.machine.budgets import automatic_budget, read_memory
from cluster.machine.choice.child import list_devices
from cluster.machine.choice.process import CallFailed, TrialProcess
from cluster.machine.choice.ranking import token_seconds
from cluster.machine.limits import usable_cores
from engines.backends.check import check
from engines.backends.devices import cpu_kernels, open_backend, read_accelerator
from engines.backends.interface import Measurement
from engines.backends.libraries import LIBRARIES
from engines.backends.sizes import CORE

T = TypeVar("T")

CALL_SHARE = 0.6  # of the time that is left, so that one hang leaves some for the other devices
LEAST_SECONDS = 10


@dataclass(frozen=True)
class Checked:
    backend: str
    device: str  # empty if the backend couldn't list its devices
    faults: tuple[str, ...]
    description: str = ""
    budget: int = 0  # the bytes that a node would offer
    speed: Measurement | None = None  # only if it passed

    @property
    def title(self) -> str:
        return f"{self.backend} on {self.device}"

    @property
    def token_seconds(self) -> float:
        return token_seconds(self.speed) if self.speed else float("inf")


def examine(name: str, device: str) -> Checked:
    """Runs in the child."""
    budget = automatic_budget(read_memory(name, device))
    backend = open_backend(device, usable_cores(), backend=name)
    description = backend.kernels if device == "cpu" else read_accelerator(device, name).description
    faults = tuple(check(backend))
    return Checked(name, device, faults, description, budget, None if faults else backend.measure())


def check_all(deadline: Deadline, backend: str | None, device: str | None) -> list[Checked]:
    """Checks every installed backend and every device, or only the ones that are named."""
    installed = [name for name, library in LIBRARIES.items() if library.folder()]
    if cpu_kernels():
        installed.append(CORE)
    return asyncio.run(_check_all(deadline, [name for name in installed if backend in (None, name)], device))


def worth_timing(checked: list[Checked]) -> list[Checked]:
    """Returns each backend's fastest GPU that beats the CPU, the fastest first, or else the fastest device."""
    passed = sorted((each for each in checked if each.speed), key=lambda each: each.token_seconds)
    by_backend: dict[str, Checked] = {}
    for each in passed:
        if each.device == "cpu":
            break
        by_backend.setdefault(each.backend, each)
    return list(by_backend.values()) or passed[:1]


async def _check_all(deadline: Deadline, backends: list[str], only_device: str | None) -> list[Checked]:
    results = []
    pairs = []
    for name in backends:
        try:
            devices = ["cpu"] if name == CORE else await _call(deadline, list_devices, LIBRARIES[name])
        except CallFailed as error:
            results.append(Checked(name, "", (str(error),)))
        else:
            pairs += [(name, device) for device in devices if only_device in (None, device)]
    for name, device in sorted(pairs, key=_urgency):
        try:
            results.append(await _call(deadline, examine, name, device))
        except CallFailed as error:
            results.append(Checked(name, device, (str(error),)))
    return results


def _urgency(pair: tuple[str, str]) -> tuple[bool, str, bool]:
    """Each backend's first GPU comes first, and the libraries' CPU devices last, in case time runs out."""
    name, device = pair
    return device == "cpu" and name != CORE, device.partition(":")[2].lstrip("0"), device == "cpu"


async def _call(deadline: Deadline, function: Callable[..., T], *arguments: object) -> T:
    process = TrialProcess()
    if deadline.left < LEAST_SECONDS:
        raise CallFailed("there was no time left to check it")
    try:
        return await process.call(CALL_SHARE * deadline.left, function, *arguments)
    finally:
        await process.close()
