"""The devices that this node offers, and their budgets."""

from collections.abc import Sequence

from cluster.config.settings import Budget, Settings
from cluster.machine.limits import Memory, host_memory
from cluster.machine.worker import Worker
from cluster.protocol.errors import SetupError
from engines.backends.devices import accelerator_names, canonical_name, open_ops, probe
from topology.sizes import show_bytes
from topology.state import Device

# What an automatic budget leaves alone: a share for other programs, and the runtime's own needs.
HOST_SHARE = 0.8
ACCELERATOR_SHARE = 0.9
RUNTIME_BYTES = 256 << 20


def open_workers(settings: Settings, threads: int) -> list[Worker]:
    named = list(dict.fromkeys(map(canonical_name, settings.devices)))
    host = host_memory()
    memories = {name: _memory_of(name, host) for name in named or accelerator_names()}
    # Memory that an accelerator shares with the host counts once.
    add_host = not named and all(memory.pool != host.pool for memory in memories.values())
    if add_host:
        memories["cpu"] = host
    for budget in settings.memory:
        if budget.device and canonical_name(budget.device) not in memories:
            raise SetupError(f"--memory names {budget.device}, but this node uses only {', '.join(memories)}")

    workers = []
    for name, memory in memories.items():
        ops = open_ops(name, threads, settings.kernels)
        fixed = _fixed_budget(name, memory, settings.memory)
        automatic = int(memory.free * (HOST_SHARE if memory.pool == host.pool else ACCELERATOR_SHARE))
        device = Device(
            name=name,
            budget=max(0, automatic - RUNTIME_BYTES) if fixed is None else fixed,
            backend="core" if ops.on_core else "torch",
            spare=name == "cpu" and add_host and len(memories) > 1,
            pool=memory.pool,
            fixed=fixed is not None,
            kernels=ops.name,
        )
        workers.append(Worker(device, ops))
    return workers


def _memory_of(name: str, host: Memory) -> Memory:
    if name == "cpu":
        return host
    accelerator = probe(name)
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
