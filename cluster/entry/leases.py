"""An entry node's hold on the adapters of its answers, which keeps them on the ring past an unload."""

import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace

from cluster.peers.roster import Roster
from cluster.protocol.errors import Interrupted, Unavailable
from cluster.tasks import wait_at_most
from topology.state import Adapter, Plan, adapter_name

LOOK_SECONDS = 0.5
PATIENCE_SECONDS = 30  # with a silent stage or, once an answer has begun, with one that keeps failing


class AdapterLeases:
    """A stage lets an adapter go once no node's state lists it or claims it. A state that shows the
    unload also shows every claim from before it, so making one needs no message."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._counts = Counter[Adapter]()

    def claimed(self) -> tuple[Adapter, ...]:
        return tuple(self._counts)

    @contextlib.contextmanager
    def hold(self, keys: Collection[str]) -> Iterator[None]:
        known = {a.key: a for a in (*self._counts, *self._roster.catalog.adapters())} if keys else {}
        gone = [adapter_name(key) for key in keys if key not in known]
        if gone:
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
        start = time.monotonic()
        while keys:
            changed = self._roster.changed.next()
            nodes = self._roster.nodes()
            if not any(h.plan.id == plan.id and h.ready for node in nodes for h in node.deployments):
                raise Interrupted("the plan has ended")
            found = {
                (f.stage, f.adapter): f for node in nodes for f in node.adapter_statuses if f.plan == plan.id
            }
            places = itertools.product(range(len(plan.stages)), keys)
            missing = [place for place in places if not (place in found and found[place].ready)]
            if not missing:
                return
            overdue = time.monotonic() - start > PATIENCE_SECONDS
            for index, key in missing:
                adapter_status = found.get((index, key))
                fault = (
                    adapter_status.fault if adapter_status else "it has not answered; see `ringlet doctor`"
                )
                if fault and (overdue or (adapter_status and not patient)):
                    node = self._roster.name_of(plan.stages[index].node)
                    raise Unavailable(f"node {node} can't hold the adapter {adapter_name(key)}: {fault}")
            await wait_at_most(changed, LOOK_SECONDS)
