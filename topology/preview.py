"""What loading a model would take and give at each precision, without loading it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from topology.adapters import with_adapters
from topology.auto import choose
from topology.offload import place_somehow
from topology.placement import DoesNotFit, offers
from topology.reconcile import deployments
from topology.settling import settle
from topology.state import Model, NodeState, Plan


@dataclass(frozen=True)
class Preview:
    model: Model  # settled
    verdict: Plan | DoesNotFit
    unloads: tuple[str, ...] = ()  # the models whose memory it needs


def previews(nodes: Sequence[NodeState], model: Model) -> list[Preview]:
    precisions = dict.fromkeys(cost.precision for cost in model.costs)
    return [_preview(nodes, replace(model, ask=replace(model.ask, precision=p))) for p in precisions]


def _preview(nodes: Sequence[NodeState], model: Model) -> Preview:
    """In the coordinator's order: adapters give way before models do, and models before experts go to disk."""
    others = tuple(h.plan.model.name for h in deployments(nodes) if h.plan.model.name != model.name)
    models = dict.fromkeys((with_adapters(nodes, model), replace(model, adapter_bytes=0)))
    for placing, leaving, each in itertools.product((choose, place_somehow), ((), others), models):
        offered = offers(nodes, model.name, *leaving)
        settled = settle(offered, each)
        if isinstance(verdict := placing(offered, settled), Plan):
            return Preview(settled, verdict, leaving)
    return Preview(settled, verdict)


def download_bytes(nodes: Sequence[NodeState], model: Model) -> int:
    """For a settled model on the hub. At most this: only a deployed model's stock is known."""
    stocks = (stock for node in nodes for stock in node.stock if stock.weights == model.weights)
    missing = model.layers - len({layer for stock in stocks for layer in stock.layers})
    return sum(file.size for file in model.files) * missing // model.layers


def disk_bytes(model: Model) -> int:
    """A settled model's converted weights."""
    cost = replace(model, adapter_bytes=0).cost(on_core=True)
    return cost.head + model.layers * cost.layer
