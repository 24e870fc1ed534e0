"""How long a step must stay open before it is taken, so that noise moves nothing. The caller gives the time."""

from collections.abc import Sequence
from dataclasses import dataclass

from topology.reconcile import Deploy, Retire
from topology.state import NodeId, NodeState, PlanId

CROWD_HOLD_SECONDS = 3  # for a further replica
JOIN_HOLD_SECONDS = 30  # for a faster plan that takes in a new node
MEASUREMENT_HOLD_SECONDS = 600  # for any other faster plan, since a measurement may be noise
NEW_SECONDS = 120  # a node is new for so long after it has joined, or after a layer that it fetched while new

_Change = tuple[
    PlanId | None, bool, tuple[NodeId, ...]
]  # the plan that ends, whether it is held, its joiners


@dataclass(frozen=True)
class _Arrival:
    incarnation: str
    layers: int  # on its disk
    new_until: float


class Holds:
    """Remembers since when each step has been open, and which nodes are new."""

    def __init__(self) -> None:
        self._arrivals: dict[NodeId, _Arrival] = {}
        self._due: dict[str, dict[_Change, float]] = {}  # by model: when each open step may be taken

    def observe(self, nodes: Sequence[NodeState], now: float) -> None:
        """Notes the nodes that have joined. One that was left out is soon no newer than any other."""
        arrivals = {}
        for node in nodes:
            layers = sum(len(stored.layers) for stored in node.stock)
            arrival = self._arrivals.get(node.id)
            fresh = _Arrival(node.incarnation, layers, now + NEW_SECONDS)
            if arrival is None or arrival.incarnation != node.incarnation:
                arrival = fresh
            is_fetching = layers > arrival.layers and now < arrival.new_until
            arrivals[node.id] = fresh if is_fetching else arrival
        self._arrivals = arrivals

    def overdue(self, model: str, steps: Sequence[Deploy | Retire], now: float) -> list[float]:
        """The seconds since each of a model's open steps was due: negative while it is held.

        A step that was not open at the last call starts its hold again.
        """
        before = self._due.get(model, {})
        due = {_change(step): before.get(_change(step), now + self._hold(step, now)) for step in steps}
        self._due[model] = due
        return [now - due[_change(step)] for step in steps]

    def _hold(self, step: Deploy | Retire, now: float) -> float:
        if isinstance(step, Retire) or not step.held:
            return 0
        if step.replaces is None:
            return CROWD_HOLD_SECONDS
        if any(now < self._arrivals[node].new_until for node in step.joiners):
            return JOIN_HOLD_SECONDS
        return MEASUREMENT_HOLD_SECONDS


def _change(step: Deploy | Retire) -> _Change:
    if isinstance(step, Retire):
        return step.plan.id, False, ()
    return step.replaces.id if step.replaces else None, step.held, step.joiners
