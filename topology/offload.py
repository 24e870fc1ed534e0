"""A plan for a mixture of experts that doesn't fit: the experts stay on disk, behind a cache."""

import bisect
from collections.abc import Sequence
from dataclasses import replace

from topology.placement import DoesNotFit, Offer, digest, least_pages, place, place_reduced
from topology.state import Model, Plan, StagePlan

SHARES = 64  # the steps in which a cache's share of the experts is searched


def has_experts(model: Model) -> bool:
    return model.cost("core").experts > 0


def place_somehow(offered: Sequence[Offer], model: Model) -> Plan | DoesNotFit:
    """Resident or else offloaded. A refusal has the bytes of the smaller of the two."""
    verdict = place(offered, model)
    if isinstance(verdict, Plan) or not has_experts(model):
        return verdict
    return place_offloaded(offered, model) or place(offered, _holding(model, 0))


def place_offloaded(offered: Sequence[Offer], model: Model, previous: Plan | None = None) -> Plan | None:
    """For a settled model. KV gets one context, and the caches all that is left.

    The layers are shared out as if each held the largest share of its experts that fits, so every
    stage's cache holds about the same share, and none is the ring's slow place.
    """
    if not has_experts(model):
        return None
    # Behind an accelerator, the host's memory does more as the system's cache of the experts' files.
    main = [offer for offer in offered if not offer.device.spare]
    devices = main if isinstance(place(main, _holding(model, 0)), Plan) else offered

    def attempt(share: int) -> Plan | DoesNotFit:
        return place(devices, _holding(model, share), previous)

    refused = bisect.bisect_left(range(SHARES), True, key=lambda s: isinstance(attempt(s), DoesNotFit))
    if not refused or not isinstance(plan := attempt(refused - 1), Plan):
        return None
    return _with_caches(replace(plan, pages=least_pages(model)), offered, model)


def place_offloaded_reduced(offered: Sequence[Offer], model: Model, previous: Plan | None) -> Plan | None:
    """After a loss, when not even the dense parts leave room for one full context."""
    plan = place_reduced(offered, _holding(model, 0), previous) if has_experts(model) else None
    return plan and _with_caches(plan, offered, model)


def supersedes(plan: Plan, current: Plan) -> bool:
    """Whether an offloaded plan should end for it, though the next one starts with empty caches."""
    gain = sum(stage.memory for stage in plan.stages) - sum(stage.memory for stage in current.stages)
    return current.offloaded and (
        not plan.offloaded
        or 4 * gain > sum(stage.expert_cache for stage in current.stages)  # as when another model has left
        or plan.model.adapter_bytes > current.model.adapter_bytes  # the caches leave a new adapter no room
    )


def _holding(model: Model, share: int) -> Model:
    """The model, were it only its dense parts, the least cache, and that many SHARES of its experts."""
    costs = tuple(
        replace(c, layer=c.layer - c.experts + c.experts * share // SHARES, working=c.working + c.least_cache)
        for c in model.costs
    )
    return replace(model, costs=costs)


def _with_caches(plan: Plan, offered: Sequence[Offer], model: Model) -> Plan:
    by_key = {offer.key: offer for offer in offered}

    def filled(stage: StagePlan) -> StagePlan:
        offer = by_key[stage.node, stage.device]
        layers = len(stage.layers)
        cost = model.cost(offer.device.backend)
        resident = (
            cost.working + cost.head * (stage.start == 0) + layers * (cost.layer + plan.pages * cost.page)
        )
        if resident <= offer.free:
            return replace(stage, memory=resident)
        return replace(stage, memory=offer.free, expert_cache=offer.free - resident + layers * cost.experts)

    reason = f"{plan.reason}, with its experts on disk since nothing else fits{_smaller(offered, model)}"
    stages = tuple(map(filled, plan.stages))
    return replace(plan, model=model, stages=stages, reason=reason, offered=digest(offered))


def _smaller(offered: Sequence[Offer], model: Model) -> str:
    """A lower precision is never chosen unasked, but the user should know of it."""
    for cost in sorted(model.costs, key=lambda cost: -cost.layer):
        smaller = cost.backend == "core" and cost.layer < model.cost("core").layer
        if smaller and isinstance(place(offered, replace(model, precision=cost.precision)), Plan):
            return f" (as :{cost.precision} it would all be in memory)"
    return ""
