"""Says why a node has no part in a plan."""

from collections.abc import Sequence

from topology.auto import GAIN, TOLERANCE, by_speed
from topology.cost import hop_seconds, layer_seconds, ring_of, stage_seconds, token_seconds
from topology.holds import JOIN_HOLD_SECONDS, MEASUREMENT_HOLD_SECONDS
from topology.layers import as_planned_by, most_stages
from topology.placement import Offer, Ring, layer_ranges, offers
from topology.pools import view_of
from topology.reconcile import deployments, successor
from topology.state import Model, NodeId, NodeState, Plan


def left_out(nodes: Sequence[NodeState], group: Sequence[NodeState], plan: Plan) -> dict[NodeId, str]:
    """Each live node that holds none of the plan's layers, and a reason that can follow "because"."""
    outside = [node for node in sorted(nodes, key=lambda node: node.name) if node.id not in plan.nodes]
    if not outside:
        return {}
    serving = {node for each in deployments(group, plan.model.name) for node in each.plan.nodes}
    group = view_of(group, plan)
    model = as_planned_by(group, plan.model)
    offered = offers(group, model.name)
    coming = successor(group, plan)

    def reason(node: NodeState) -> str:
        if node.draining:
            return "it is draining"
        if node.id in serving:
            return "it serves another replica"
        for failure in node.failures:
            if failure.model == model.name:
                return f"it can't load the model: {failure.text.rstrip('.')}"
        if not model.runs_on(node):
            return "it needs a newer Ringlet for this model"
        if all(node.id != member.id for member in group):
            return "it lacks a link to one of the other nodes"
        if any(node.id in member.doubts for member in group):
            return "it has only just joined"
        if node.devices and any(node.id == member.id and not member.devices for member in group):
            return "it is kept for another replica"
        if coming and node.id in coming.plan.nodes:
            hold = f", and the gain has lasted {MEASUREMENT_HOLD_SECONDS} s" if coming.held else ""
            if node.id in coming.joiners:
                hold = f", and the gain has lasted {JOIN_HOLD_SECONDS} s, or longer if it is no longer new"
            return f"it joins once the next plan's layers are on disk{hold}"
        if model.unsplittable and most_stages(model) == 1:
            return f"the model must be on one device: {model.unsplittable}"
        own = [offer for offer in offered if offer.node == node.id and offer.room(model).holds_a_layer()]
        if not own:
            return "it has no room for a layer"
        if len(plan.stages) == model.layers:
            return "each layer has a device of its own already"
        if len(plan.stages) == most_stages(model):
            return f"the model can't be split further: {model.unsplittable}"
        if not by_speed(offered, model):
            return "the model fits without it"
        ring = ring_of(offered, plan)
        return _too_slow(own, ring, model) if ring else "the plan is ending"

    return {node.id: reason(node) for node in outside}


def _too_slow(own: Sequence[Offer], ring: Ring, model: Model) -> str:
    """Says what a node's best device would cost the ring as it is, with an equal share of the layers."""
    devices = [offer for offer, _ in ring]
    best = min(own, key=lambda offer: layer_seconds(offer, model))
    usual = sum(stage_seconds(offer, model, layers) for offer, layers in layer_ranges(ring)) / model.layers
    computing = (layer_seconds(best, model) - usual) * model.layers / (len(ring) + 1)
    travelling = min(
        hop_seconds(before, best) + hop_seconds(best, after) - hop_seconds(before, after)
        for before, after in zip(devices, devices[1:] + devices[:1], strict=True)
    )
    now = token_seconds(ring, model)
    if len({offer.node for offer in devices}) == 1 and 0 < computing + travelling <= (TOLERANCE - 1) * now:
        return "one stream would be slower with it, and the model fits without it"
    if now + computing + travelling <= TOLERANCE * now:
        return f"it would gain too little: a working plan changes only for {GAIN - 1:.0%}"
    if computing > travelling:
        cause = f"it takes {layer_seconds(best, model) / usual:.1f} times as long over a layer"
    else:
        cause = f"its links would add {1000 * travelling:.1f} ms to a token's {1000 * now:.1f} ms"
    return f"{cause}, and the model fits without it"
