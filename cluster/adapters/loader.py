"""Keeps each running stage supplied with its layers of every adapter in use."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from cluster.adapters.store import AdapterStore
from cluster.machine.device_thread import DeviceThread
from cluster.peers.roster import Roster
from cluster.tasks import stop_all, wait_at_most
from engines.adapters.lora_set import LoraSet
from engines.errors import ModelError
from topology.adapters import held_bytes, unreserved_bytes
from topology.sizes import show_bytes
from topology.state import Adapter, AdapterStatus, Device, Plan, adapter_name

log = logging.getLogger(__name__)

LOOK_SECONDS = 0.5
RETRY_SECONDS = 3
GRACE_SECONDS = 3  # a cancelled answer's last frame may still be on its way round


@dataclass(eq=False)
class _StageAdapters:
    plan: Plan
    index: int
    loras: LoraSet | None  # None if the engine takes no adapters
    thread: DeviceThread
    statuses: dict[str, AdapterStatus] = field(default_factory=dict)  # by the adapter's key

    @property
    def device(self) -> str:
        return self.plan.stages[self.index].device

    def unreserved_bytes(self, *more: AdapterStatus) -> int:
        return unreserved_bytes(self.plan, self.index, [*self.statuses.values(), *more])


class AdapterLoader:
    def __init__(
        self,
        roster: Roster,
        store: AdapterStore,
        adapters_in_use: Callable[[], list[Adapter]],
        own_devices: Callable[[], Sequence[Device]],
        make_room: Callable[[], None],
    ) -> None:
        """`own_devices` count `unreserved_bytes` as used. `make_room` is called when those have grown."""
        self._roster = roster
        self._store = store
        self._adapters_in_use = adapters_in_use
        self._own_devices = own_devices
        self._make_room = make_room
        self._stages: list[_StageAdapters] = []

    def statuses(self) -> tuple[AdapterStatus, ...]:
        return tuple(status for stage in self._stages for status in stage.statuses.values())

    def warnings(self) -> list[str]:
        faults = {adapter_name(status.adapter): status.fault for status in self.statuses() if status.fault}
        texts = [f"It can't hold the adapter {name}: {fault}." for name, fault in faults.items()]
        return [*self._store.warnings(), *texts]

    def unreserved_bytes(self, device: str) -> int:
        """Returns what adapters take of a device beyond the plans' own reservations."""
        return sum(stage.unreserved_bytes() for stage in self._stages if stage.device == device)

    async def supply(self, plan: Plan, index: int, loras: LoraSet | None, thread: DeviceThread) -> None:
        """Runs for as long as the stage does. Each adapter has a task of its own, so a slow one delays no other."""
        stage = _StageAdapters(plan, index, loras, thread)
        self._stages.append(stage)
        tasks: dict[str, asyncio.Task[None]] = {}
        last_used: dict[str, float] = {}
        try:
            while True:
                changed = self._roster.changed.next()
                now = time.monotonic()
                for adapter in self._adapters_in_use():
                    if adapter.model == plan.model.name:
                        last_used[adapter.key] = now
                        if adapter.key not in tasks:
                            tasks[adapter.key] = asyncio.create_task(self._hold(stage, adapter))
                for key in [key for key, then in last_used.items() if now - then > GRACE_SECONDS]:
                    await stop_all([tasks.pop(key)])
                    del last_used[key]
                await wait_at_most(changed, LOOK_SECONDS)
        finally:
            self._stages.remove(stage)
            await stop_all(list(tasks.values()))

    async def _hold(self, stage: _StageAdapters, adapter: Adapter) -> None:
        """Keeps the adapter on the stage until this is cancelled."""
        loras = stage.loras
        try:
            await self._load_until_it_works(stage, adapter)
            self._roster.announce()
            await asyncio.Future()
        finally:
            del stage.statuses[adapter.key]
            if loras:
                stage.thread.submit(lambda: loras.drop(adapter.key))
            self._roster.announce()

    async def _load_until_it_works(self, stage: _StageAdapters, adapter: Adapter) -> None:
        unloaded = AdapterStatus(stage.plan.id, stage.index, adapter.key)
        stage.statuses[adapter.key] = unloaded
        logged = ""
        while True:
            try:
                return await self._load(stage, adapter)
            except Exception as error:  # it costs this adapter, not the deployment
                fault = str(error).partition("\n")[0] or type(error).__name__
                if fault != logged:
                    log.warning("Can't hold the adapter %s: %s", adapter.name, fault)
                    logged = fault
                stage.statuses[adapter.key] = replace(unloaded, fault=fault)
                self._roster.announce()
            await asyncio.sleep(RETRY_SECONDS)

    async def _load(self, stage: _StageAdapters, adapter: Adapter) -> None:
        loras = stage.loras
        if loras is None:
            raise ModelError(f"the {stage.plan.model.engine} engine takes no adapters")
        layers = [layer for layer in adapter.layers if layer in stage.plan.stages[stage.index].layers]
        status = replace(
            stage.statuses[adapter.key], memory=held_bytes(adapter, stage.plan.model) * len(layers)
        )
        await self._wait_for_memory(stage, status)
        stage.statuses[adapter.key] = status
        self._make_room()
        # A layer at a time, so that an unload stops the download.
        parts = [(layer, await self._store.run(self._store.read, adapter, layer)) for layer in layers]
        await stage.thread.run(lambda: loras.hold(adapter.key, loras.prepare(parts)))
        stage.statuses[adapter.key] = replace(status, ready=True, fault="")

    async def _wait_for_memory(self, stage: _StageAdapters, status: AdapterStatus) -> None:
        """Raises ModelError if the adapter doesn't fit, unless another is about to be dropped."""
        while True:
            device = next(device for device in self._own_devices() if device.name == stage.device)
            needed = stage.unreserved_bytes(status) - stage.unreserved_bytes()
            shortfall = device.used + needed - device.budget
            if not needed or shortfall <= 0:
                return
            in_use = {adapter.key for adapter in self._adapters_in_use()}
            if all(other.adapter in in_use for other in self.statuses()):
                raise ModelError(
                    f"its layers there take {show_bytes(status.memory)}, which is {show_bytes(shortfall)} over the "
                    f"budget of {stage.device}; unload another adapter, or raise --memory, "
                    "or load it while the model is unloaded, so that the next plan makes room"
                )
            await asyncio.sleep(LOOK_SECONDS)
