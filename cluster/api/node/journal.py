"""What has happened to the cluster lately, read from the differences between snapshots of it."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from topology.reconcile import deployments
from topology.state import Model, NodeId, NodeState, Plan

MAX_EVENTS = 100

Kind = Literal["joined", "lost", "loading", "ready", "recovered", "moved", "unloaded", "waiting", "failed"]
Change = tuple[Kind, str]


@dataclass(frozen=True)
class Event:
    id: int
    time: float
    kind: Kind
    text: str


@dataclass
class _Course:
    """One model's way from loading to unloading."""

    serving: Plan | None = None  # its last plan that was ready
    broken_at: float | None = None  # when that plan lost a node
    said: str = ""  # why it is not serving


class Journal:
    def __init__(self) -> None:
        self.events: deque[Event] = deque(maxlen=MAX_EVENTS)
        self._ids = itertools.count(1)
        self._names: dict[tuple[NodeId, str], str] = {}  # by id and incarnation
        self._failures: set[tuple[NodeId, str]] = set()
        self._courses: dict[str, _Course] = {}

    def observe(self, nodes: Sequence[NodeState], now: float) -> None:
        """`nodes` are the live ones, this node first."""
        changes = [*self._membership(nodes), *self._new_failures(nodes)]
        for model in nodes[0].models:
            changes += self._progress(model, nodes, now)
        self.events.extend(Event(next(self._ids), now, *change) for change in changes)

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
            for note in node.failures:
                self._failures.add((node.id, note.model))
                if (node.id, note.model) not in before:
                    yield "failed", f"Node {node.name} can't load {note.model}: {note.text}"

    def _progress(self, model: Model, nodes: Sequence[NodeState], now: float) -> Iterator[Change]:
        running = deployments(nodes, model.name)
        if model.unloaded:
            if not running and model.name in self._courses:
                del self._courses[model.name]
                yield "unloaded", f"{_stem(model)} was {'removed' if model.removed else 'unloaded'}"
            return
        course = self._courses.setdefault(model.name, _Course())
        if course.serving and course.broken_at is None and not self._whole(course.serving):
            course.broken_at = now
        # A head goes on reporting its plan as ready until it too has noticed the loss.
        ready = [
            deployment.plan for deployment in running if deployment.ready and self._whole(deployment.plan)
        ]
        if ready:
            if course.broken_at is not None or not (course.serving and _among(course.serving, ready)):
                yield _arrival(ready[0], course, now)
                self._courses[model.name] = _Course(ready[0])
        elif running:
            if not course.serving and course.said != "loading":
                course.said = "loading"
                yield "loading", f"{_stem(model)} is loading"
        elif course.said != "waiting" and (reason := _why_unplaced(model, nodes)):
            course.said = "waiting"
            yield "waiting", reason

    def _whole(self, plan: Plan) -> bool:
        return all((stage.node, stage.incarnation) in self._names for stage in plan.stages)


def _among(plan: Plan, plans: Sequence[Plan]) -> bool:
    return any(plan.id == other.id for other in plans)


def _arrival(plan: Plan, course: _Course, now: float) -> Change:
    name = _stem(plan.model)
    nodes = _nodes_of(plan)
    if course.broken_at is not None:
        return "recovered", f"{name} recovered on {nodes}, {now - course.broken_at:.1f} s after the loss"
    if course.serving and course.serving.model.serves_like(plan.model):
        return "moved", f"{name} was placed again, on {nodes}"
    return "ready", f"{name} is ready on {nodes}"


def _stem(model: Model) -> str:
    return model.name.rpartition("/")[2]


def _nodes_of(plan: Plan) -> str:
    return f"{len(plan.nodes)} node{'s' * (len(plan.nodes) > 1)}"


def _why_unplaced(model: Model, nodes: Sequence[NodeState]) -> str | None:
    notes = (note for node in nodes if node.id == nodes[0].follows for note in node.unplaced)
    return next((n.text for n in notes if (n.model, n.version) == (model.name, model.version)), None)
