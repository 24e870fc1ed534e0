"""What loading a model would take and give at each precision, without loading it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from topology.backends import STORAGE_BACKEND
from topology.gguf_precisions import shown_precision
from topology.layers import as_planned_by, sizes_of, with_costs_of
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
    """A preview for each of the model's precisions. `nodes` are the coordinator's group."""
    open_choice = replace(model, precision="", ask=replace(model.ask, precision=""))
    # A GGUF's compact precision comes last, and takes the place of the other that is shown by its name.
    shown = {shown_precision(each): each for each in as_planned_by(nodes, open_choice).precisions}
    asks = [replace(model.ask, precision=precision) for precision in shown.values()]
    return [_preview(nodes, replace(model, ask=ask)) for ask in asks]


def _preview(nodes: Sequence[NodeState], model: Model) -> Preview:
    running = [deployment.plan.model.name for deployment in deployments(nodes)]
    others = tuple(name for name in running if name != model.name)
    for leaving in ((), others):
        freed = [_without(node, leaving) for node in nodes]
        plan = target(freed, model, None)
        if plan:
            return Preview(plan.model, plan, leaving)
    offered = offers(freed, model.name)
    settled = settle(offered, as_planned_by(nodes, model))
    return Preview(with_costs_of(settled, model), place_somehow(offered, settled))


def _without(node: NodeState, models: Sequence[str]) -> NodeState:
    """The node without those models. It has no failures either, since a load makes every node try again."""
    offered = offers([node], *models)
    devices = tuple(replace(offer.device, used=offer.device.budget - offer.free) for offer in offered)
    staying = tuple(deployment for deployment in node.deployments if deployment.plan.model.name not in models)
    return replace(node, devices=devices, deployments=staying, failures=())


def download_bytes(nodes: Sequence[NodeState], model: Model) -> int:
    """An estimate of what a settled model on the hub has yet to download: the share of its missing layers.

    It may be too high, since nodes report only the layers of deployed models.
    """
    stocks = (stored for node in nodes for stored in node.stock if stored.weights == model.weights)
    on_disk = {layer for stored in stocks for layer in stored.layers}
    sizes = sizes_of(model.unplanned, STORAGE_BACKEND)
    missing = sum(layer.weights for index, layer in enumerate(sizes.layers) if index not in on_disk)
    return sum(file.size for file in model.files) * missing // sizes.weights.total


def disk_bytes(model: Model, layers: range | None = None) -> int:
    """The size of a settled model's converted weights, or of some of its layers. Layer 0 includes the head."""
    if layers is None:
        layers = range(model.layers)
    sizes = sizes_of(model.unplanned, STORAGE_BACKEND)
    head = sizes.head if layers.start == 0 else 0
    return head + sizes.weights.over(layers)
