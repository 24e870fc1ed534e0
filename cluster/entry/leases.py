"""An entry node's leases on the adapters of its answers, which keep them on the ring past an unload."""

import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from cluster.control.catalog import Catalog
from cluster.control.snapshot import Snapshot
from cluster.peers.roster import Roster
from cluster.protocol.errors import Interrupted, Unavailable
from cluster.tasks import wait_at_most
from topology.state import Adapter, AdapterStatus, NodeId, NodeState, Plan, adapter_name

POLL_SECONDS = 0.5
PATIENCE_SECONDS = 30  # with a silent stage or, once an answer has begun, with one that keeps failing


class AdapterLeases:
    """Counts the answers that use each adapter.

    A stage lets an adapter go once no node's state lists it or leases it. A state that shows the unload also
    shows every lease from before it, so taking a lease needs no message.
    """

    def __init__(self, roster: Roster, catalog: Catalog, snapshot: Snapshot) -> None:
        self._roster = roster
        self._catalog = catalog
        self._snapshot = snapshot
        self._counts = Counter[Adapter]()

    def held(self) -> tuple[Adapter, ...]:
        return tuple(self._counts)

    def adapters_in_use(self) -> list[Adapter]:
        """Returns the adapters that any node leases, and then those that any node lists.

        A peer's own list counts, since one that has not heard of an unload may still start an answer.
        """
        peers = self._roster.peers()
        leased = [*self.held(), *(adapter for peer in peers for adapter in peer.leases)]
        listed = [*self._catalog.adapter_list.records(), *(a for peer in peers for a in peer.adapters)]
        return leased + [adapter for adapter in listed if not adapter.removed]

    @contextlib.contextmanager
    def hold(self, keys: Collection[str]) -> Iterator[None]:
        """Leases the adapters with those keys, or raises Unavailable if one is gone."""
        known = {a.key: a for a in (*self._counts, *self._catalog.adapters())} if keys else {}
        gone = [adapter_name(key) for key in keys if key not in known]
        if gone:
            raise Unavailable(f"the adapter {gone[0]} was just unloaded or replaced; send the request again")
        # A lease travels in every heartbeat, so it leaves out what only the router needs.
        leases = Counter(replace(known[key], examples=(), patterns=()) for key in keys)
        self._counts += leases
        try:
            yield
        finally:
            self._counts -= leases

    async def wait_until_loaded(self, plan: Plan, keys: Collection[str], patient: bool = False) -> None:
        """Waits until every stage holds those adapters, so that no frame ever waits for one.

        Raises Interrupted if the plan ends, and Unavailable if a stage can't load one. With `patient`, a stage
        that has failed gets time to try again.
        """
        if not keys:
            return
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            changed = self._roster.changed.next()
            statuses = _statuses(self._snapshot(), plan)
            overdue = time.monotonic() > deadline
            loaded = True
            places = [(each.node, index) for index, stage in enumerate(plan.stages) for each in stage.holders]
            for (node, stage), key in itertools.product(places, keys):
                status = statuses.get((node, stage, key))
                if status and status.ready:
                    continue
                loaded = False
                if status is None and overdue:
                    raise self._refusal(node, key, "it has not answered; see `ringlet doctor`")
                if status and status.fault and (overdue or not patient):
                    raise self._refusal(node, key, status.fault)
            if loaded:
                return
            await wait_at_most(changed, POLL_SECONDS)

    def _refusal(self, node: NodeId, key: str, fault: str) -> Unavailable:
        name = self._roster.name_of(node)
        return Unavailable(f"node {name} can't hold the adapter {adapter_name(key)}: {fault}")


def _statuses(nodes: Sequence[NodeState], plan: Plan) -> dict[tuple[NodeId, int, str], AdapterStatus]:
    """Returns the plan's statuses by node, stage and adapter key, or raises Interrupted if it has ended."""
    running = (deployment for node in nodes for deployment in node.deployments)
    if not any(deployment.plan.id == plan.id and deployment.ready for deployment in running):
        raise Interrupted("the plan has ended")
    statuses = ((node.id, status) for node in nodes for status in node.adapter_statuses)
    return {
        (node, status.stage, status.adapter): status for node, status in statuses if status.plan == plan.id
    }
