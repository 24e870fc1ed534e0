"""The devices that this node offers, and their budgets."""

from collections.abc import Sequence
from functools import partial

from cluster.config.settings import Budget, Settings
from cluster.machine.device_thread import DeviceThread
from cluster.machine.limits import Memory, host_memory
from cluster.machine.worker import Worker
from cluster.protocol.errors import SetupError
from engines.backends.devices import accelerator_names, canonical_name, open_backend, read_accelerator
from topology.sizes import show_bytes
from topology.state import Device

# What an automatic budget leaves alone: a share for other programs, and the runtime's own needs.
HOST_SHARE = 0.8
ACCELERATOR_SHARE = 0.9
RUNTIME_BYTES = 256 << 20


async def open_workers(settings: Settings, threads: int) -> list[Worker]:
    """Opens each device that this node offers, on a thread of its own. The caller closes those threads."""
    chosen = list(dict.fromkeys(map(canonical_name, settings.devices)))
    host = host_memory()
    device_threads = {name: DeviceThread(name) for name in chosen or accelerator_names()}
    try:
        memories = {
            name: await thread.run(partial(_memory_of, name, host)) for name, thread in device_threads.items()
        }
        # Memory that an accelerator shares with the host counts once.
        adds_host = not chosen and all(memory.pool != host.pool for memory in memories.values())
        if adds_host:
            device_threads["cpu"] = DeviceThread("cpu")
            memories["cpu"] = host
        for budget in settings.memory:
            if budget.device and canonical_name(budget.device) not in memories:
                raise SetupError(
                    f"--memory names {budget.device}, but this node uses only {', '.join(memories)}"
                )

        workers = []
        for name, thread in device_threads.items():
            memory = memories[name]
            backend = await thread.run(partial(open_backend, name, threads, settings.kernels))
            fixed = _fixed_budget(name, memory, settings.memory)
            device = Device(
                name=name,
                budget=_automatic_budget(memory, host) if fixed is None else fixed,
                backend=backend.name,
                spare=name == "cpu" and adds_host and len(memories) > 1,
                pool=memory.pool,
                fixed=fixed is not None,
                kernels=backend.kernels,
            )
            workers.append(Worker(device, backend, thread))
    except BaseException:
        for thread in device_threads.values():
            thread.close()
        raise
    return workers


def _automatic_budget(memory: Memory, host: Memory) -> int:
    share = HOST_SHARE if memory.pool == host.pool else ACCELERATOR_SHARE
    return max(0, int(memory.free * share) - RUNTIME_BYTES)


def _memory_of(name: str, host: Memory) -> Memory:
    if name == "cpu":
        return host
    accelerator = read_accelerator(name)
    if accelerator.uuid is None:
        return Memory(min(accelerator.free, host.free), accelerator.total, host.pool)
    return Memory(accelerator.free, accelerator.total, accelerator.uuid)


def _fixed_budget(name: str, memory: Memory, budgets: Sequence[Budget]) -> int | None:
    general = [budget for budget in budgets if not budget.device]
    specific = [budget for budget in budgets if budget.device and canonical_name(budget.device) == name]
    if not (general or specific):
        return None
    size = (specific or general)[-1].of(memory.total)
    if size > memory.total:
        raise SetupError(
            f"--memory gives {name} {show_bytes(size)}, but it has only {show_bytes(memory.total)}"
        )
    return size
