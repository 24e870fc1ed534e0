"""An entry node's hold on the adapters of its answers, which keeps them on the ring past an unload."""

import contextlib
import time
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace

from cluster.errors import Interrupted, Unavailable
from cluster.peers.roster import Roster
from cluster.tasks import wait_at_most
from topology.state import Adapter, Plan

LOOK_SECONDS = 0.5
PATIENCE_SECONDS = 30  # for an answer that has begun, with a stage that can't get its adapter


class Claims:
    """A stage lets an adapter go once no node's state lists it or claims it. A state that shows the
    unload also shows every claim from before it, so making one needs no message."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._counts = Counter[Adapter]()

    def claimed(self) -> tuple[Adapter, ...]:
        return tuple(self._counts)

    @contextlib.contextmanager
    def holding(self, keys: Collection[str]) -> Iterator[None]:
        known = {a.key: a for a in (*self._counts, *self._roster.catalog.adapters())} if keys else {}
        if gone := [key.rpartition(" ")[0] for key in keys if key not in known]:
            raise Unavailable(f"the adapter {gone[0]} was just unloaded or replaced; send the request again")
        mine = Counter(replace(known[key], examples=(), patterns=()) for key in keys)
        self._counts += mine
        try:
            yield
        finally:
            self._counts -= mine

    async def fitted(self, plan: Plan, keys: Collection[str], patient: bool = False) -> None:
        """Waits until every stage holds those adapters, so that no frame ever waits for one.

        Raises Interrupted if the plan ends, and Unavailable if a stage can't have one.
        """
        deadline = time.monotonic() + PATIENCE_SECONDS * patient
        while keys:
            changed, nodes = self._roster.changed.next(), self._roster.nodes()
            if not any(h.plan.id == plan.id and h.ready for node in nodes for h in node.holdings):
                raise Interrupted("the plan has ended")
            found = [(n, f) for n in nodes for f in n.fittings if f.plan == plan.id and f.adapter in keys]
            if sum(fitting.ready for _, fitting in found) == len(keys) * len(plan.stages):
                return
            for node, fitting in found:
                if fitting.fault and time.monotonic() >= deadline:
                    name = fitting.adapter.rpartition(" ")[0]
                    raise Unavailable(f"node {node.name} can't hold the adapter {name}: {fitting.fault}")
            await wait_at_most(changed, LOOK_SECONDS)
