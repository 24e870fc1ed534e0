"""Fetches, in the background, the layers that this node will need for the next plan."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence

from cluster.models.repository import ModelRepository
from cluster.peers.roster import Roster
from engines.errors import ModelError
from engines.interface import shard_parts
from topology.failover import Outlook, look_ahead
from topology.membership import group_of
from topology.reconcile import deployments
from topology.state import NodeState, Plan, PlanId, StoredLayers

log = logging.getLogger(__name__)

LOOK_SECONDS = 0.5
LINKS_SECONDS = 5  # in a large cluster some round trip has always just changed
RETRY_SECONDS = 10
SPARE_DISK_BYTES = 1 << 30  # a copy that may never be used doesn't take the last of the disk


class LayerPrefetcher:
    def __init__(
        self, repository: ModelRepository, roster: Roster, on_failure: Callable[[str, str], None]
    ) -> None:
        self._repository = repository
        self._roster = roster
        self._on_failure = on_failure
        self._stock: dict[str, StoredLayers] = {}
        self._outlooks: dict[PlanId, tuple[object, Outlook]] = {}  # and the circumstances that each is for
        self._done: dict[str, Outlook] = {}  # for which a model's stock is complete
        self._faults: dict[str, tuple[str, float]] = {}

    def stock(self) -> tuple[StoredLayers, ...]:
        return tuple(self._stock.values())

    def covered(self, nodes: Sequence[NodeState], plan: Plan) -> bool:
        """Whether the plan would survive any single loss without a download."""
        return plan.id in self._outlooks and self._outlooks[plan.id][1].covered(nodes)

    def warnings(self) -> list[str]:
        return [f"It can't keep spare layers of {name}: {text}." for name, (text, _) in self._faults.items()]

    async def run(self) -> None:
        links: object = None
        links_due = 0.0
        while True:
            nodes = self._roster.nodes()
            group = group_of(nodes[0].follows, nodes)
            running = {deployment.plan.model.name: deployment for deployment in reversed(deployments(group))}
            running = {
                m.name: running[m.name] for m in nodes[0].models if m.name in running and not m.unloaded
            }
            for known in (self._stock, self._done, self._faults):
                for name in known.keys() - running.keys():
                    del known[name]
            for ended in self._outlooks.keys() - {deployment.plan.id for deployment in running.values()}:
                del self._outlooks[ended]
            if time.monotonic() > links_due:
                links = [node.peers for node in group]
                links_due = time.monotonic() + LINKS_SECONDS
            circumstances = [(n.id, n.incarnation, n.devices, n.doubts, n.failures) for n in group], links
            busy = False
            for name, deployment in running.items():
                if not deployment.ready:  # until then, a plan's own downloads have the network to themselves
                    continue
                plan = deployment.plan
                due = self._faults.get(name, ("", 0))[1] < time.monotonic()
                if plan.id not in self._outlooks or self._outlooks[plan.id][0] != circumstances:
                    self._outlooks[plan.id] = circumstances, await asyncio.to_thread(look_ahead, group, plan)
                if due and self._done.get(name) is not (outlook := self._outlooks[plan.id][1]):
                    if await self._fetch_one(plan, *outlook.layers_to_keep(self._roster.id)):
                        busy = True
                    elif name not in self._faults:
                        self._done[name] = outlook
            await asyncio.sleep(0 if busy else LOOK_SECONDS)

    async def _fetch_one(self, plan: Plan, needed: list[int], spare: list[int]) -> bool:
        """Whether there was a layer to fetch. One at a time, since the cluster may change meanwhile."""
        model = plan.model
        repository = self._repository
        layer = None
        try:
            await repository.run(repository.language, model)  # any survivor may have to be an entry node
            weights = await repository.run(repository.weights, model)
            stock = StoredLayers(model.weights, await repository.run(weights.stock))
            self._stock[model.name] = stock
            layer = next((layer for layer in needed + spare if layer not in stock.layers), None)
            if layer is not None:
                cost = model.cost("core")
                if (
                    layer not in needed
                    and weights.store.free_bytes() < SPARE_DISK_BYTES + cost.layer + cost.head
                ):
                    raise ModelError("the disk is nearly full")
                for part in shard_parts(range(layer, layer + 1)):
                    await repository.run(weights.fetch, part)
        except Exception as error:  # whatever it is, the deployment itself is well
            if needed and layer in (None, *needed) and self._roster.id not in plan.nodes:
                self._on_failure(model.name, str(error))  # so that the plan stops waiting for this node
            elif self._faults.get(model.name, ("", 0))[0] != str(error):
                log.warning("Can't keep spare layers of %s: %s", model.name, error)
            self._faults[model.name] = str(error), time.monotonic() + RETRY_SECONDS
            return False
        self._faults.pop(model.name, None)
        if layer is None:
            self._roster.announce()
        return layer is not None
