"""Why a node has no part in a plan."""

from collections.abc import Sequence

from topology.auto import GAIN, TOLERANCE, by_speed
from topology.cost import hop_seconds, layer_seconds, ring_of, token_seconds
from topology.placement import Offer, least_pages, offers, room_for
from topology.reconcile import HOLD_SECONDS, successor
from topology.state import NodeId, NodeState, Plan


def left_out(nodes: Sequence[NodeState], group: Sequence[NodeState], plan: Plan) -> dict[NodeId, str]:
    """Each live node that holds none of its layers, and a reason that can follow "because"."""
    outside = [node for node in sorted(nodes, key=lambda node: node.name) if node.id not in plan.nodes]
    if not outside:
        return {}
    model = plan.model
    offered = offers(group, plan.model.name)
    coming = successor(group, plan)

    def reason(node: NodeState) -> str:
        own = [o for o in offered if o.node == node.id and room_for(o, model, least_pages(model), head=False)]
        failure = next((note for note in node.failures if note.model == model.name), None)
        if failure:
            return f"it can't load the model: {failure.text.rstrip('.')}"
        if all(node.id != member.id for member in group):
            return "it lacks a link to one of the other nodes"
        if any(node.id in member.doubts for member in group):
            return "it has only just joined"
        if coming and node.id in coming.plan.nodes:
            hold = f", and the gain has lasted {HOLD_SECONDS} s" if coming.held else ""
            return f"it joins once the next plan's layers are on disk{hold}"
        if model.unsplittable:
            return f"the model must be on one device: {model.unsplittable}"
        if not own:
            return "it has no room for a layer"
        if len(plan.stages) == model.layers:
            return "each layer has a device of its own already"
        return _too_slow(own, offered, plan) if by_speed(offered, model) else "the model fits without it"

    return {node.id: reason(node) for node in outside}


def _too_slow(own: Sequence[Offer], offered: Sequence[Offer], plan: Plan) -> str:
    """What its best device would cost the plan as it is, with an equal share of the layers."""
    ring = ring_of(offered, plan)
    if not ring:
        return "the plan is ending"
    model = plan.model
    devices = [offer for offer, _ in ring]
    offer = min(own, key=lambda offer: layer_seconds(offer, model))
    usual = sum(layers * layer_seconds(device, model) for device, layers in ring) / model.layers
    computing = (layer_seconds(offer, model) - usual) * model.layers / (len(ring) + 1)
    travelling = min(
        hop_seconds(before, offer) + hop_seconds(offer, after) - hop_seconds(before, after)
        for before, after in zip(devices, devices[1:] + devices[:1], strict=True)
    )
    now = token_seconds(ring, model)
    if now + computing + travelling <= TOLERANCE * now:
        return f"it would gain too little: a working plan changes only for {GAIN - 1:.0%}"
    if computing > travelling:
        cause = f"it takes {layer_seconds(offer, model) / usual:.1f} times as long over a layer"
    else:
        cause = f"its links would add {1000 * travelling:.1f} ms to a token's {1000 * now:.1f} ms"
    return f"{cause}, and the model fits without it"
