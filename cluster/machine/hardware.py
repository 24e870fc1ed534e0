"""Opens the devices that this node offers."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from cluster.config.settings import Settings
from cluster.machine.budgets import automatic_budget, fixed_budget, read_memory
from cluster.machine.choice.chooser import Choice, choose
from cluster.machine.choice.trials import OPEN_SECONDS, Failed
from cluster.machine.device_thread import DeviceThread
from cluster.machine.health import hardware_warnings
from cluster.machine.limits import host_memory
from cluster.machine.worker import Worker
from cluster.protocol.errors import SetupError
from engines.backends.check import first_line
from engines.backends.devices import canonical_name, open_backend
from topology.state import Device


@dataclass(frozen=True)
class OpenDevices:
    workers: list[Worker]
    warnings: list[str]


async def open_workers(settings: Settings, threads: int) -> OpenDevices:
    """Opens each device that this node offers, on a thread of its own. The caller closes those threads."""
    choice = await choose(settings, threads)
    failed = list(choice.failed)
    workers: list[Worker] = []
    with contextlib.ExitStack() as on_failure:
        for gpu in choice.gpus:
            try:
                opening = _open([gpu.name, *gpu.other_names], gpu.backend, settings, threads)
                worker = await asyncio.wait_for(opening, OPEN_SECONDS)
            except SetupError:
                raise
            except Exception as error:  # it has passed its trial, and another program may have taken it since
                failed.append(Failed(gpu.backend, gpu.name, first_line(error)))
            else:
                on_failure.callback(worker.thread.close)
                workers.append(worker)
        if _offers_cpu(settings, workers):
            cpu = await _open(["cpu"], choice.cpu_backend, settings, threads)
            on_failure.callback(cpu.thread.close)
            is_slowest = bool(workers) and all(gpu.beats_cpu for gpu in choice.gpus)
            cpu.device = replace(cpu.device, spare=is_slowest and not settings.devices)
            workers.append(cpu)
        _refuse_stray_budgets(settings, choice, workers)
        on_failure.pop_all()
    return OpenDevices(workers, hardware_warnings(failed, choice.missed_gpus))


async def _open(names: Sequence[str], backend_name: str, settings: Settings, threads: int) -> Worker:
    name = names[0]
    thread = DeviceThread(name)
    try:
        memory = await thread.run(partial(read_memory, backend_name, name))
        fixed = fixed_budget(names, memory, settings.memory)
        backend = await thread.run(partial(open_backend, name, threads, settings.kernels, backend_name))
    except BaseException:
        thread.close()
        raise
    device = Device(
        name=name,
        budget=automatic_budget(memory) if fixed is None else fixed,
        backend=backend.name,
        pool=memory.pool,
        fixed=fixed is not None,
        kernels=backend.kernels,
    )
    return Worker(device, backend, thread)


def _offers_cpu(settings: Settings, gpus: Sequence[Worker]) -> bool:
    """Memory that a GPU shares with the host counts once. With no GPU left, the CPU stands in."""
    if not gpus:
        return True
    if settings.devices:
        return "cpu" in map(canonical_name, settings.devices)
    host = host_memory()
    return all(gpu.device.pool != host.pool for gpu in gpus)


def _refuse_stray_budgets(settings: Settings, choice: Choice, workers: Sequence[Worker]) -> None:
    """A budget for a GPU that has failed, or that lost to the CPU, is no mistake of the user's."""
    if any(not failed.device for failed in choice.failed):
        return
    used = [worker.device.name for worker in workers]
    allowed = list(map(canonical_name, settings.devices)) or [name for name in choice.seen if name != "cpu"]
    for budget in settings.memory:
        if budget.device and canonical_name(budget.device) not in [*used, *allowed]:
            raise SetupError(f"--memory names {budget.device}, but this node uses only {', '.join(used)}")
