"""The layers and KV on this node's devices. A plan only arranges them, and the next reuses what did not move."""

import gc
import logging
from collections.abc import Callable, Mapping
from typing import TypeVar

from cluster.kv_store import mask_of
from cluster.machine.worker import Worker
from cluster.models.repository import ModelRepository
from cluster.models.weights import Weights
from cluster.protocol.errors import Interrupted
from cluster.ring.fallbacks import fallback_warning
from cluster.ring.faults import OutOfMemory, forget_locals
from cluster.ring.kv_cache import KvCache
from engines.backends.fallback import Fallback, backend_of
from engines.batch import pages_for
from engines.groups import Share
from engines.interface import HEAD_PART, Shard, shard_parts
from engines.kv_pools import KvPools
from engines.offload.cache import ExpertCache
from topology.state import Model, Plan, PlanId
from topology.windows import window_pages

log = logging.getLogger(__name__)
T = TypeVar("T")


class LoadedShard:
    """One model's consecutive layers on one device, as far as they have been loaded."""

    def __init__(
        self,
        worker: Worker,
        model: Model,
        layers: range,
        pools: KvPools,
        expert_cache: int = 0,
        share: Share | None = None,
    ) -> None:
        self.worker = worker
        self.model = model
        self.layers = layers
        self.share = share  # of each matrix, on a member of a group
        self.kv = KvCache(layers, pools)
        self.experts = ExpertCache(expert_cache) if expert_cache else None
        self.progress = 0.0  # of the load, from 0 to 1
        self.fallbacks: dict[str, Fallback] = {}  # its parts that run on another backend
        self._expert_cache_bytes = expert_cache
        self._parts: dict[str, object] = {}
        self._freed = False

    def take_from(self, old: "LoadedShard") -> None:
        """Moves over whatever this shard would otherwise load or allocate again."""
        if old.model.weights != self.model.weights or old.share != self.share:
            return
        same_layers = old.layers == self.layers
        same_encoder = old.model.mmproj_revision == self.model.mmproj_revision
        # Frame 0 can't ask a group's other members whether they have kept their KV.
        keeps_kv = same_encoder and old.kv.pools == self.kv.pools and not self.share
        if keeps_kv and same_layers:
            self.kv = old.kv
            old.kv = KvCache()
        elif keeps_kv:  # the old plan's last frame may still be running, so nothing is taken from under it
            self.kv.states = {layer: old.kv.states[layer] for layer in self.layers if layer in old.kv.states}
            self.kv.contents = old.kv.contents
        # Offloaded layers are bound to their expert cache, and to each other.
        same_cache = old._expert_cache_bytes == self._expert_cache_bytes
        if same_cache and (not self.experts or (same_layers and old.progress == 1)):
            self.experts = old.experts
            if self.experts:  # status counts them for each plan
                self.experts.hits = self.experts.misses = 0
            reusable = [name for name in shard_parts(self.layers) if name in old._parts]
            self._parts = {name: old._parts.pop(name) for name in reusable}

    def layers_present(self) -> int:
        return len(self._parts.keys() - {HEAD_PART})

    async def load(self, repository: ModelRepository, weights: Weights) -> Shard:
        """Loads a part at a time, so that a cancelled load stops soon and other models' frames run in between."""
        missing = [name for name in shard_parts(self.layers) if name not in self._parts]

        def on_fetched(done: int) -> None:
            self.progress = done / (len(missing) + 1)

        await repository.fetch(self.model, missing, on_fetched, weights if self.share else None)
        try:
            self.fallbacks = await self._on_device(lambda: self._find_fallbacks(weights))
            for name in missing:
                await self._load_part(repository, weights, name)
            shard = await self._on_device(lambda: self._assemble(weights))
        except Exception as error:
            forget_locals(error)
            if self.worker.backend.is_out_of_memory(error):
                raise OutOfMemory(self.worker.device.name) from None
            raise
        self.progress = 1
        return shard

    def free(self) -> None:
        """Gives its memory back, on the device's thread and before any load that is queued later."""

        def free() -> None:
            held_memory = bool(self._parts or self.kv.states)
            self._parts.clear()
            self.kv.states.clear()
            self.experts = None
            if held_memory:
                gc.collect()  # modules and tracebacks hold tensors in cycles
                try:
                    self.worker.backend.release_memory()
                except RuntimeError as error:  # a device that has failed
                    log.debug("Can't release the memory of %s: %s", self.worker.device.name, error)

        self._freed = True
        self.worker.thread.submit(free)

    async def _load_part(self, repository: ModelRepository, weights: Weights, name: str) -> None:
        layout = backend_of(name, self.fallbacks, self.worker.backend).layout
        if layout:
            stored = await repository.run(weights.read_laid_out, name, layout, self.experts is not None)
        else:
            stored = await repository.run(weights.read, name)

        def load() -> None:
            backend = self.worker.backend
            self._parts[name] = weights.engine.load_part(
                name, stored, weights.precision, backend, self.experts
            )

        await self._on_device(load)

    async def _on_device(self, function: Callable[[], T]) -> T:
        if self._freed:  # its plan has ended, and the load is about to be cancelled
            raise Interrupted("the layers have been freed")
        return await self.worker.thread.run(function)

    def _find_fallbacks(self, weights: Weights) -> dict[str, Fallback]:
        found = weights.engine.fallbacks(weights.precision, self.worker.backend)
        return {name: found[name] for name in shard_parts(self.layers) if name in found}

    def _assemble(self, weights: Weights) -> Shard:
        engine = weights.engine
        backend = self.worker.backend
        kv = self.kv
        kv.contents.keep_only(mask_of(kv.states))
        for layer in self.layers:
            if layer not in kv.states:
                kv.states[layer] = engine.new_state(layer, weights.precision, kv.pools, backend)
        return engine.shard(
            self.layers,
            dict(self._parts),
            kv.states,
            weights.precision,
            kv.pools.pages,
            backend,
            self.experts,
        )


class LoadedStage:
    """What one stage of a plan has on its device: its shard and, on the head, the draft model."""

    def __init__(self, plan: Plan, index: int, worker: Worker, rank: int = 0) -> None:
        placed = plan.stages[index].holders[rank]
        share = Share(tuple(member.share for member in placed.members), rank) if placed.members else None
        self.plan = plan.id
        self.memory = placed.memory
        pools = KvPools(plan.pages, window_pages(plan), q8=plan.model.kv == "q8")
        self.shard = LoadedShard(worker, plan.model, placed.layers, pools, placed.expert_cache, share)
        self.draft: LoadedShard | None = None
        if index == 0 and rank == 0 and plan.model.drafts:
            (draft,) = plan.model.drafts
            self.draft = LoadedShard(worker, draft, range(draft.layers), KvPools(pages_for(draft.context)))

    def take_from(self, old: "LoadedStage") -> None:
        self.shard.take_from(old.shard)
        if self.draft and old.draft:
            self.draft.take_from(old.draft)

    def free(self) -> None:
        self.shard.free()
        if self.draft:
            self.draft.free()


class LoadedLayers:
    """Everything that is on this node's devices, whether a plan runs on it or has just ended."""

    def __init__(self, workers: Mapping[str, Worker]) -> None:
        self._workers = workers
        self._stages: dict[tuple[str, str], LoadedStage] = {}  # by model and device

    def arrange(self, plan: Plan, index: int, rank: int = 0) -> LoadedStage:
        """Gives a stage what its device holds of the model already, and frees the rest of that."""
        device = plan.stages[index].holders[rank].device
        stage = LoadedStage(plan, index, self._workers[device], rank)
        old = self._stages.get((plan.model.name, device))
        if old:
            stage.take_from(old)
            old.free()
        self._stages[plan.model.name, device] = stage
        return stage

    def holds(self, plan: PlanId) -> bool:
        return any(stage.plan == plan for stage in self._stages.values())

    def memory(self, device: str) -> int:
        return sum(stage.memory for (_, name), stage in self._stages.items() if name == device)

    def plans_on(self, device: str) -> list[PlanId]:
        return [stage.plan for (_, name), stage in self._stages.items() if name == device]

    def warnings(self) -> list[str]:
        shards = [shard for stage in self._stages.values() for shard in (stage.shard, stage.draft) if shard]
        return [
            fallback_warning(shard.model.name, shard.worker.backend.name, shard.fallbacks)
            for shard in shards
            if shard.fallbacks
        ]

    def free(self, plan: PlanId) -> None:
        """Frees what no later plan has taken over from this one."""
        for key, stage in list(self._stages.items()):
            if stage.plan == plan:
                del self._stages[key]
                stage.free()
