"""The coordinator's next step for a model: snapshot in, decision out."""

from collections.abc import Sequence
from dataclasses import dataclass

from topology.placement import DoesNotFit, digest, offers, place
from topology.settling import explain, settle
from topology.state import Holding, Model, NodeState, Plan


@dataclass(frozen=True)
class Deploy:
    plan: Plan
    replaces: Plan | None


@dataclass(frozen=True)
class Retire:
    plan: Plan


@dataclass(frozen=True)
class Unplaced:
    reason: str


def deployments(nodes: Sequence[NodeState], model: str) -> list[Holding]:
    """As their heads report them, lowest id first."""
    found = [h for n in nodes for h in n.holdings if h.plan.model.name == model and h.plan.head == n.id]
    return sorted(found, key=lambda holding: holding.plan.id)


def usable(nodes: Sequence[NodeState], model: str) -> list[NodeState]:
    return [node for node in nodes if all(failure.model != model for failure in node.failures)]


def decide(
    group: Sequence[NodeState], model: Model, last: Plan | None = None
) -> Deploy | Retire | Unplaced | None:
    """`last` is the model's latest plan, which may have ended. None means that nothing need change."""
    running = deployments(group, model.name)
    if len(running) > 1:
        return next((Retire(extra.plan) for extra in running[1:] if not extra.active_requests), None)
    current = running[0] if running else None
    offered = offers(usable(group, model.name), model.name)
    if current and current.active_requests:
        return None
    if current and current.plan.offered == digest(offered) and current.plan.model.serves_like(model):
        return None

    settled = settle(offered, model)
    plan = place(offered, settled, current.plan if current else last)
    if isinstance(plan, DoesNotFit):
        if current:
            return None if current.plan.model.serves_like(model) else Retire(current.plan)
        failures = [
            f"Node {n.name} can't load it: {f.text}"
            for n in group
            for f in n.failures
            if f.model == model.name
        ]
        return Unplaced(
            " ".join(failures + [explain(offered, settled, plan)] * bool(offered or not failures))
        )
    if current and (current.plan.stages, current.plan.model) == (plan.stages, plan.model):
        return None
    return Deploy(plan, current.plan if current else None)
