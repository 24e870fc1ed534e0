"""Fetches, in the background, the layers that this node will need for the next plan."""

import asyncio
import functools
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cluster.control.snapshot import Snapshot
from cluster.models.background import BackgroundWork
from cluster.models.repository import ModelRepository
from cluster.peers.roster import Roster
from cluster.text.language_cache import LanguageCache
from engines.errors import ModelError
from engines.interface import shard_parts
from topology.failover import Outlook, look_ahead
from topology.membership import group_of
from topology.preview import disk_bytes
from topology.reconcile import deployments
from topology.state import DeploymentStatus, Model, NodeState, Plan, PlanId, StoredLayers

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
LINKS_SECONDS = 5  # in a large cluster some round trip has always just changed
RETRY_SECONDS = 10
SPARE_DISK_BYTES = 1 << 30  # a copy that may never be used doesn't take the last of the disk


@dataclass(frozen=True)
class _FailedFetch:
    text: str
    retry_at: float


@dataclass(frozen=True)
class _CachedOutlook:
    outlook: Outlook | None  # None if the planner raised
    circumstances: object  # it holds for as long as these compare equal


class LayerPrefetcher:
    def __init__(
        self,
        repository: ModelRepository,
        languages: LanguageCache,
        roster: Roster,
        snapshot: Snapshot,
        on_failure: Callable[[str, str], None],
    ) -> None:
        """`on_failure` takes a model's name, and why this node can't fetch layers that a plan waits for."""
        self._repository = repository
        self._background = BackgroundWork(repository, snapshot)
        self._languages = languages
        self._roster = roster
        self._snapshot = snapshot
        self._on_failure = on_failure
        self._outlooks: dict[PlanId, _CachedOutlook] = {}
        self._completed: dict[PlanId, Outlook] = {}  # the outlook whose layers are all on disk
        # These are by the model's name.
        self._stored: dict[str, StoredLayers] = {}
        self._failures: dict[str, _FailedFetch] = {}

    def stored_layers(self) -> tuple[StoredLayers, ...]:
        return tuple(self._stored.values())

    def covered(self, nodes: Sequence[NodeState], plan: Plan) -> bool:
        """Says whether the plan would survive any single loss without a download."""
        cached = self._outlooks.get(plan.id)
        return bool(cached and cached.outlook and cached.outlook.covered(nodes))

    def warnings(self) -> list[str]:
        failures = self._failures.items()
        texts = [f"It can't keep spare layers of {name}: {failure.text}." for name, failure in failures]
        return [*self._repository.warnings(), *texts]

    async def run(self) -> None:
        links: object = None
        links_due = 0.0
        while True:
            nodes = self._snapshot()
            group = group_of(nodes[0].follows, nodes)
            running = _running(nodes[0], group)
            self._forget_all_but(running)
            if time.monotonic() > links_due:
                links = [node.peers for node in group]
                links_due = time.monotonic() + LINKS_SECONDS
            members = [(n.id, n.incarnation, n.devices, n.doubts, n.failures, n.lap_times) for n in group]
            replicas = [(each.plan.id, each.ready) for each in running]
            busy = False
            for deployment in running:
                if deployment.ready:  # until then, a plan's own downloads have the network to themselves
                    outlook = await self._outlook(group, deployment.plan, (members, links, replicas))
                    if outlook and await self._advance(deployment.plan, outlook):
                        busy = True
            await asyncio.sleep(0 if busy else POLL_SECONDS)

    def _forget_all_but(self, running: Sequence[DeploymentStatus]) -> None:
        names = {deployment.plan.model.name for deployment in running}
        for by_name in (self._stored, self._failures):
            for name in by_name.keys() - names:
                del by_name[name]
        for ended in self._outlooks.keys() - {deployment.plan.id for deployment in running}:
            del self._outlooks[ended]
            self._completed.pop(ended, None)

    async def _outlook(self, group: list[NodeState], plan: Plan, circumstances: object) -> Outlook | None:
        cached = self._outlooks.get(plan.id)
        name = plan.model.name
        if cached and cached.outlook and cached.circumstances == circumstances:
            return cached.outlook
        failure = self._failures.get(name)
        if cached and not cached.outlook and failure and time.monotonic() <= failure.retry_at:
            return None
        try:
            outlook = await asyncio.to_thread(look_ahead, group, plan)
        except Exception as error:  # the plan itself is well, and the other models go on
            if cached is None or cached.outlook:
                log.exception("The planner failed on the plans that may follow that of %s", name)
            text = f"the planner failed with {error!r}"
            self._failures[name] = _FailedFetch(text, time.monotonic() + RETRY_SECONDS)
            outlook = None
        self._outlooks[plan.id] = _CachedOutlook(outlook, circumstances)
        return outlook

    async def _advance(self, plan: Plan, outlook: Outlook) -> bool:
        """Fetches the outlook's next layer if one is due, and says whether it did."""
        name = plan.model.name
        failure = self._failures.get(name)
        if self._completed.get(plan.id) is outlook or (failure and time.monotonic() <= failure.retry_at):
            return False
        needed, spare = outlook.layers_to_keep(self._roster.id)
        fetching = asyncio.create_task(self._fetch_one(plan, needed, spare))
        try:
            while not fetching.done():
                await asyncio.wait([fetching], timeout=POLL_SECONDS)
                if not fetching.done() and not self._is_loaded(plan.model):
                    return False
        finally:
            fetching.cancel()
        fetched = fetching.result()
        if not fetched and name not in self._failures:
            self._completed[plan.id] = outlook
        return fetched

    def _is_loaded(self, model: Model) -> bool:
        """Says whether the cluster still wants that revision in memory."""
        records = self._snapshot()[0].models
        return any(
            (record.name, record.revision) == (model.name, model.revision) and not record.unloaded
            for record in records
        )

    async def _fetch_one(self, plan: Plan, needed: list[int], spare: list[int]) -> bool:
        """Fetches one layer at most, since the cluster may change meanwhile, and says whether it did."""
        model = plan.model
        repository = self._repository
        layer = None
        try:
            await self._languages.load(model)  # any survivor may have to be an entry node
            weights = await repository.run(repository.weights, model)
            stored = StoredLayers(model.weights, await repository.run(weights.stock))
            self._stored[model.name] = stored
            layer = next((layer for layer in needed + spare if layer not in stored.layers), None)
            if layer is not None:
                size = disk_bytes(model, range(layer, layer + 1))
                if layer not in needed and weights.store.free_bytes() < SPARE_DISK_BYTES + size:
                    raise ModelError("the disk is nearly full")
                for part in shard_parts(range(layer, layer + 1)):
                    await self._background.run(functools.partial(weights.fetch, part))
        except Exception as error:  # whatever it is, the deployment itself is well
            last_failure = self._failures.get(model.name)
            if needed and layer in (None, *needed) and self._roster.id not in plan.nodes:
                self._on_failure(model.name, str(error))  # so that the plan stops waiting for this node
            elif last_failure is None or last_failure.text != str(error):
                log.warning("Can't keep spare layers of %s: %s", model.name, error)
            self._failures[model.name] = _FailedFetch(str(error), time.monotonic() + RETRY_SECONDS)
            return False
        self._failures.pop(model.name, None)
        if layer is None:
            self._roster.announce()
        return layer is not None


def _running(own: NodeState, group: list[NodeState]) -> list[DeploymentStatus]:
    """Returns the deployments of each model that should stay loaded, with the default model's first."""
    loaded = (model for model in own.models if not model.unloaded)
    return [deployment for model in loaded for deployment in deployments(group, model.name)]
