"""A plan for a mixture of experts that doesn't fit: the experts stay on disk, behind a cache."""

from collections.abc import Sequence
from dataclasses import replace

from topology.placement import Offer, place
from topology.state import PAGE_TOKENS, Model, Plan


def place_offloaded(offered: Sequence[Offer], model: Model, previous: Plan | None = None) -> Plan | None:
    """For a settled model. KV gets one context, and the caches all that is left."""
    if not model.cost(on_core=True).experts:
        return None
    dense = tuple(
        replace(c, layer=c.layer - c.experts, working=c.working + c.least_cache) for c in model.costs
    )
    if not isinstance(plan := place(offered, replace(model, costs=dense), previous), Plan):
        return None
    pages, by_key, stages = -(-model.context // PAGE_TOKENS), {offer.key: offer for offer in offered}, []
    for stage in plan.stages:
        offer, count = by_key[stage.node, stage.device], len(stage.layers)
        cost = model.cost(offer.device.on_core)
        fixed = stage.memory - cost.least_cache - count * (plan.pages - pages) * cost.page
        cache = min(offer.free - fixed, max(cost.least_cache, count * cost.experts))
        stages.append(replace(stage, memory=fixed + cache, expert_cache=cache))
    reason = f"{plan.reason}, with its experts on disk since nothing else fits"
    return replace(plan, model=model, stages=tuple(stages), pages=pages, reason=reason)
