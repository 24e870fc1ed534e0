"""What has happened to the cluster lately, read from the differences between snapshots of it."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from cluster.control.snapshot import why_unplaced
from topology.reconcile import deployments
from topology.state import Model, NodeId, NodeState, Plan

MAX_EVENTS = 100

ClusterEventKind = Literal[
    "joined", "lost", "loading", "ready", "recovered", "moved", "unloaded", "waiting", "failed"
]
Change = tuple[ClusterEventKind, str]


@dataclass(frozen=True)
class ClusterEvent:
    id: int
    time: float
    kind: ClusterEventKind
    text: str


@dataclass
class _ModelHistory:
    """What has happened to one model since it was asked for."""

    serving: Plan | None = None  # its last plan that was ready
    replicas: int = 1  # that were ready
    broken_at: float | None = None  # when that plan lost a node
    reported: str = ""  # the kind of the last event that said why it is not serving


class Journal:
    def __init__(self) -> None:
        self.events: deque[ClusterEvent] = deque(maxlen=MAX_EVENTS)
        self._ids = itertools.count(1)
        self._names: dict[tuple[NodeId, str], str] = {}  # by id and incarnation
        self._failures: set[tuple[NodeId, str]] = set()
        self._histories: dict[str, _ModelHistory] = {}

    def observe(self, nodes: Sequence[NodeState], now: float) -> None:
        """Records what has changed since the last snapshot."""
        changes = [*self._membership(nodes), *self._new_failures(nodes)]
        for model in nodes[0].models:
            changes += self._progress(model, nodes, now)
        self.events.extend(ClusterEvent(next(self._ids), now, *change) for change in changes)

    def _membership(self, nodes: Sequence[NodeState]) -> Iterator[Change]:
        before = self._names
        self._names = {(node.id, node.incarnation): node.name for node in nodes}
        for key, name in before.items():
            if key not in self._names:
                yield "lost", f"Node {name} was lost"
        for key, name in self._names.items():
            if key not in before:
                yield "joined", f"Node {name} {'started' if key[0] == nodes[0].id else 'joined'}"

    def _new_failures(self, nodes: Sequence[NodeState]) -> Iterator[Change]:
        before = self._failures
        self._failures = set()
        for node in nodes:
            for failure in node.failures:
                self._failures.add((node.id, failure.model))
                if (node.id, failure.model) not in before:
                    yield "failed", f"Node {node.name} can't load {failure.model}: {failure.text}"

    def _progress(self, model: Model, nodes: Sequence[NodeState], now: float) -> Iterator[Change]:
        running = deployments(nodes, model.name)
        if model.unloaded:
            if not running and model.name in self._histories:
                del self._histories[model.name]
                yield "unloaded", f"{_stem(model)} was {'removed' if model.removed else 'unloaded'}"
            return
        history = self._histories.setdefault(model.name, _ModelHistory())
        if history.serving and history.broken_at is None and not self._all_alive(history.serving):
            history.broken_at = now
        # A head goes on reporting its plan as ready until it too has noticed the loss.
        ready = [
            deployment.plan for deployment in running if deployment.ready and self._all_alive(deployment.plan)
        ]
        if ready:
            if history.broken_at is not None or not (history.serving and _among(history.serving, ready)):
                is_twin = (
                    history.replicas > 1 and history.serving and history.serving.replica != ready[0].replica
                )
                if history.broken_at is not None or not is_twin:
                    yield _arrival(ready[0], history, now)
            if len(ready) != history.replicas:
                count = "1 replica" if len(ready) == 1 else f"{len(ready)} replicas"
                yield "ready", f"{_stem(model)} has {count} ready"
            self._histories[model.name] = _ModelHistory(ready[0], len(ready))
        elif running:
            if not history.serving and history.reported != "loading":
                history.reported = "loading"
                yield "loading", f"{_stem(model)} is loading"
        elif history.reported != "waiting":
            problem = why_unplaced(nodes, model)
            if problem:
                history.reported = "waiting"
                yield "waiting", problem.text

    def _all_alive(self, plan: Plan) -> bool:
        return all((stage.node, stage.incarnation) in self._names for stage in plan.holders)


def _among(plan: Plan, plans: Sequence[Plan]) -> bool:
    return any(plan.id == other.id for other in plans)


def _arrival(plan: Plan, history: _ModelHistory, now: float) -> Change:
    name = _stem(plan.model)
    nodes = _nodes_of(plan)
    if history.broken_at is not None:
        return "recovered", f"{name} recovered on {nodes}, {now - history.broken_at:.1f} s after the loss"
    if history.serving and history.serving.model.serves_like(plan.model):
        cause = f", because {plan.cause}" if plan.cause else ""
        return "moved", f"{name} was placed again, on {nodes}{cause}"
    return "ready", f"{name} is ready on {nodes}"


def _stem(model: Model) -> str:
    return model.name.rpartition("/")[2]


def _nodes_of(plan: Plan) -> str:
    return "1 node" if len(plan.nodes) == 1 else f"{len(plan.nodes)} nodes"
