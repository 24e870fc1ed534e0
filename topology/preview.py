"""What loading a model would take and give at each precision, without loading it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from topology.offload import place_somehow
from topology.placement import DoesNotFit, offers
from topology.reconcile import deployments, target
from topology.settling import settle
from topology.state import Model, NodeState, Plan


@dataclass(frozen=True)
class Preview:
    model: Model  # settled
    verdict: Plan | DoesNotFit
    unloads: tuple[str, ...] = ()  # the models whose memory it needs


def previews(nodes: Sequence[NodeState], model: Model) -> list[Preview]:
    """`nodes` are the coordinator's group."""
    precisions = dict.fromkeys(cost.precision for cost in model.costs)
    return [_preview(nodes, replace(model, ask=replace(model.ask, precision=p))) for p in precisions]


def _preview(nodes: Sequence[NodeState], model: Model) -> Preview:
    others = tuple(h.plan.model.name for h in deployments(nodes) if h.plan.model.name != model.name)
    for leaving in ((), others):
        freed = [_without(node, leaving) for node in nodes]
        plan = target(freed, model, None)
        if plan:
            return Preview(plan.model, plan, leaving)
    offered = offers(freed, model.name)
    settled = settle(offered, model)
    return Preview(settled, place_somehow(offered, settled))


def _without(node: NodeState, models: Sequence[str]) -> NodeState:
    """With no failures either, since a load makes every node try again."""
    devices = tuple(replace(o.device, used=o.device.budget - o.free) for o in offers([node], *models))
    deployments = tuple(
        deployment for deployment in node.deployments if deployment.plan.model.name not in models
    )
    return replace(node, devices=devices, deployments=deployments, failures=())


def download_bytes(nodes: Sequence[NodeState], model: Model) -> int:
    """For a settled model on the hub. At most this: only a deployed model's stock is known."""
    stocks = (stock for node in nodes for stock in node.stock if stock.weights == model.weights)
    missing = model.layers - len({layer for stock in stocks for layer in stock.layers})
    return sum(file.size for file in model.files) * missing // model.layers


def disk_bytes(model: Model) -> int:
    """A settled model's converted weights."""
    cost = replace(model, adapter_bytes=0).cost("core")
    return cost.head + model.layers * cost.layer
