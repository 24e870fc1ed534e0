"""Changes a working plan without moving a layer or resizing its KV pool, so that its prefix cache survives."""

from collections.abc import Sequence
from dataclasses import replace

from topology.placement import Offer
from topology.state import Model, Plan, PlanId, StagePlan
from topology.windows import window_room


def replan_in_place(offered: Sequence[Offer], model: Model, current: Plan) -> Plan | None:
    """The current stages and pages with the memory that `model` needs, or None if that doesn't fit.

    The plan keeps its digest of the devices, so that a node that has joined since is still taken in later.
    """
    if current.has_groups:  # a group's KV ends with its plan anyway
        return None
    by_key = {offer.key: offer for offer in offered}
    stages = []
    for stage in current.stages:
        offer = by_key.get(stage.key)
        if offer is None or offer.incarnation != stage.incarnation:
            return None
        resized = _resized(stage, offer, model, current.pages)
        if resized is None:
            return None
        stages.append(resized)
    room = window_room(model.costs)
    return replace(current, id=PlanId(""), model=model, stages=tuple(stages), window_room=room)


def _resized(stage: StagePlan, offer: Offer, model: Model, pages: int) -> StagePlan | None:
    sizes = offer.sizes(model)
    resident = sizes.stage_bytes(stage.layers, pages)
    if not stage.expert_cache:
        return replace(stage, memory=resident) if resident <= offer.free else None
    # An expert cache has all of its device's free memory, so it must shrink for anything to be added.
    dense = resident - sizes.experts.over(stage.layers)
    cache = min(stage.expert_cache, offer.free - dense)
    if cache < max(1, model.cost(offer.device.backend).least_cache):
        return None
    return replace(stage, memory=dense + cache, expert_cache=cache)
