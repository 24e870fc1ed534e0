"""Keeps each stage supplied with its layers of every adapter, and this node's disk with all of them."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace

from cluster.adapters.store import AdapterStore
from cluster.entry.leases import AdapterLeases
from cluster.peers.roster import Roster
from cluster.tasks import stop_all, wait_at_most
from engines.adapters.lora_set import LoraSet
from engines.errors import ModelError
from engines.interface import Shard
from engines.native.decoder import Decoder
from topology.adapters import held_bytes, unreserved_bytes
from topology.sizes import show_bytes
from topology.state import Adapter, AdapterStatus, Device, Model, Plan, PlanId, adapter_name

log = logging.getLogger(__name__)

LOOK_SECONDS = 0.5
RETRY_SECONDS = 3
GRACE_SECONDS = 3  # a cancelled answer's last frame may still be on its way round


class AdapterLoader:
    def __init__(self, roster: Roster, adapter_store: AdapterStore, leases: AdapterLeases) -> None:
        self._roster = roster
        self._adapter_store = adapter_store
        self._leases = leases
        self._plans: dict[tuple[PlanId, int], Plan] = {}
        self._adapter_statuses: dict[tuple[PlanId, int], dict[str, AdapterStatus]] = {}
        self._stored_adapters: set[str] = set()
        self._faults: dict[str, str] = {}  # in copying, by revision
        self._described = deque[str]()  # revisions, from the shelf's threads

    def adapter_statuses(self) -> tuple[AdapterStatus, ...]:
        return tuple(
            adapter_status for stage in self._adapter_statuses.values() for adapter_status in stage.values()
        )

    def stored_adapters(self) -> tuple[str, ...]:
        return tuple(sorted(self._stored_adapters))

    def warnings(self) -> list[str]:
        unfit = {adapter_name(f.adapter): f.fault for f in self.adapter_statuses() if f.fault}
        return [
            *(f"It can't hold the adapter {n}: {fault}." for n, fault in unfit.items()),
            *self._faults.values(),
        ]

    def counted(self, devices: Sequence[Device]) -> tuple[Device, ...]:
        """With what adapters take beyond the plans' own reservations."""
        extra = dict.fromkeys((device.name for device in devices), 0)
        for (_, index), plan in self._plans.items():
            extra[plan.stages[index].device] += unreserved_bytes(plan, index, self.adapter_statuses())
        return tuple(replace(device, used=device.used + extra[device.name]) for device in devices)

    async def describe(self, name: str, source: str, base: Model) -> Adapter:
        """Stores the adapter. If the caller has gone by then, nobody wants it, and `stock` deletes it."""

        def store() -> Adapter:
            adapter = self._adapter_store.describe(name, source, base)
            self._described.append(adapter.revision)
            return adapter

        return await self._adapter_store.run(store)

    async def supply(self, plan: Plan, index: int, shard: Shard) -> None:
        """For as long as the stage runs. Each adapter has a task of its own, so a slow one delays no other."""
        loras = shard.adapters if isinstance(shard, Decoder) else None
        place = (plan.id, index)
        self._plans[place], self._adapter_statuses[place] = plan, {}
        tasks: dict[str, asyncio.Task[None]] = {}
        wanted_at: dict[str, float] = {}
        try:
            while True:
                changed = self._roster.changed.next()
                now = time.monotonic()
                for adapter in self._wanted():
                    if adapter.model == plan.model.name:
                        wanted_at[adapter.key] = now
                        if adapter.key not in tasks:
                            tasks[adapter.key] = asyncio.create_task(self._fit(plan, index, loras, adapter))
                for key in [key for key, then in wanted_at.items() if now - then > GRACE_SECONDS]:
                    await stop_all([tasks.pop(key)])
                    del wanted_at[key]
                await wait_at_most(changed, LOOK_SECONDS)
        finally:
            try:
                await stop_all(list(tasks.values()))
            finally:
                del self._plans[place], self._adapter_statuses[place]

    async def stock(self, stored: Iterable[Adapter]) -> None:
        """Copies every adapter whole, so that any one node can supply it. Deletes those that nobody wants."""
        wanted_at = {adapter.revision: time.monotonic() for adapter in stored}
        tasks: dict[str, asyncio.Task[None]] = {}
        try:
            while True:
                changed = self._roster.changed.next()
                now = time.monotonic()
                while self._described:
                    wanted_at[self._described.popleft()] = now
                for adapter in self._wanted():
                    wanted_at[adapter.revision] = now
                    if adapter.revision not in tasks:
                        tasks[adapter.revision] = asyncio.create_task(self._copy(adapter))
                for revision in [r for r, then in wanted_at.items() if now - then > 2 * GRACE_SECONDS]:
                    await stop_all([tasks.pop(revision)] if revision in tasks else [])
                    self._stored_adapters.discard(revision)
                    self._faults.pop(revision, None)
                    del wanted_at[revision]
                    await self._adapter_store.run(self._adapter_store.remove, revision)
                await wait_at_most(changed, LOOK_SECONDS)
        finally:
            await stop_all(list(tasks.values()))

    def _wanted(self) -> list[Adapter]:
        """Those of running answers first. A peer that has not heard of an unload may still start one."""
        peers = self._roster.peers()
        claimed = [*self._leases.claimed(), *(adapter for peer in peers for adapter in peer.leases)]
        listed = [*self._roster.catalog.adapter_records(), *(a for peer in peers for a in peer.adapters)]
        return claimed + [adapter for adapter in listed if not adapter.removed]

    async def _copy(self, adapter: Adapter) -> None:
        while True:
            try:
                for layer in adapter.layers:
                    await self._adapter_store.run(self._adapter_store.fetch, adapter, layer)
            except Exception as error:  # whatever it is, the node itself is well
                self._faults[adapter.revision] = (
                    f"It can't keep a copy of the adapter {adapter.name}: {error}."
                )
                await asyncio.sleep(RETRY_SECONDS)
            else:
                self._faults.pop(adapter.revision, None)
                self._stored_adapters.add(adapter.revision)
                return self._roster.announce()

    async def _fit(self, plan: Plan, index: int, loras: LoraSet | None, adapter: Adapter) -> None:
        """Holds the adapter until it is cancelled."""
        adapter_statuses = self._adapter_statuses[plan.id, index]
        key = adapter.key
        fault = ""
        bare = AdapterStatus(plan.id, index, key)
        adapter_statuses[key] = bare
        try:
            while True:
                try:
                    if loras is None:
                        raise ModelError(f"the {plan.model.engine} engine takes no adapters")
                    await self._load(plan, index, loras, adapter)
                    break
                except Exception as error:  # it costs this adapter, not the deployment
                    if fault != (fault := str(error).partition("\n")[0] or type(error).__name__):
                        log.warning("Can't hold the adapter %s: %s", adapter.name, fault)
                    adapter_statuses[key] = replace(bare, fault=fault)
                    self._roster.announce()
                await asyncio.sleep(RETRY_SECONDS)
            self._roster.announce()
            await asyncio.Future()
        finally:
            del adapter_statuses[key]
            if loras:
                loras.drop(key)
            self._roster.announce()

    async def _load(self, plan: Plan, index: int, loras: LoraSet, adapter: Adapter) -> None:
        adapter_statuses = self._adapter_statuses[plan.id, index]
        stage = plan.stages[index]
        adapter_store = self._adapter_store
        layers = [layer for layer in adapter.layers if layer in stage.layers]
        adapter_status = replace(
            adapter_statuses[adapter.key], memory=held_bytes(adapter, plan.model) * len(layers)
        )
        while short := self._shortfall(plan, index, adapter_status):
            wanted = {each.key for each in self._wanted()}
            if all(
                each.adapter in wanted for each in self.adapter_statuses()
            ):  # otherwise some is about to be free
                raise ModelError(
                    f"its layers there take {show_bytes(adapter_status.memory)}, which is {show_bytes(short)} over the "
                    f"budget of {stage.device}; unload another adapter, or raise --memory, "
                    "or load it while the model is unloaded, so that the next plan makes room"
                )
            await asyncio.sleep(LOOK_SECONDS)
        adapter_statuses[adapter.key] = adapter_status
        for layer in layers:  # one at a time, so that an unload stops the download
            await adapter_store.run(adapter_store.fetch, adapter, layer)
        updates = await adapter_store.run(
            loras.prepare, ((layer, adapter_store.read(adapter, layer)) for layer in layers)
        )
        loras.hold(adapter.key, updates)
        adapter_statuses[adapter.key] = replace(adapter_status, ready=True, fault="")

    def _shortfall(self, plan: Plan, index: int, adapter_status: AdapterStatus) -> int:
        device = next(d for d in self._roster.own().devices if d.name == plan.stages[index].device)
        now = self.adapter_statuses()
        more = unreserved_bytes(plan, index, (*now, adapter_status)) - unreserved_bytes(plan, index, now)
        return max(0, device.used + more - device.budget) if more else 0
