"""Places a mixture of experts that doesn't fit: the experts stay on disk, behind a cache."""

import bisect
from collections.abc import Sequence
from dataclasses import replace

from topology.backends import STORAGE_BACKEND
from topology.layers import sizes_of
from topology.placement import DoesNotFit, Offer, digest, fits, least_pages, main_offers, place, place_reduced
from topology.state import COMPACT_GGUF, Cost, Model, Plan, StagePlan

SHARES = 64  # the steps in which a cache's share of the experts is searched


def has_experts(model: Model) -> bool:
    return sizes_of(model, STORAGE_BACKEND).experts.total > 0


def place_somehow(offered: Sequence[Offer], model: Model) -> Plan | DoesNotFit:
    """A resident plan, or else an offloaded one. A refusal has the bytes of the smaller of the two."""
    outcome = place(offered, model)
    if isinstance(outcome, Plan) or not has_experts(model):
        return outcome
    return place_offloaded(offered, model) or place(offered, _with_expert_share(model, 0))


def place_offloaded(offered: Sequence[Offer], model: Model, previous: Plan | None = None) -> Plan | None:
    """An offloaded plan for a settled model. KV gets one context, and the caches all that is left.

    The layers are shared out as if each held the largest share of its experts that fits, so every
    stage's cache holds about the same share, and none is the ring's slow place.
    """
    if not has_experts(model):
        return None
    # Behind an accelerator, the host's memory does more as the system's cache of the experts' files.
    main = main_offers(offered)
    devices = main if fits(main, _with_expert_share(model, 0)) else offered

    def attempt(share: int) -> Plan | DoesNotFit:
        return place(devices, _with_expert_share(model, share), previous)

    refused = bisect.bisect_left(
        range(SHARES), True, key=lambda share: isinstance(attempt(share), DoesNotFit)
    )
    plan = attempt(refused - 1) if refused else None
    if not isinstance(plan, Plan):
        return None
    return _with_caches(replace(plan, pages=least_pages(model)), offered, model)


def place_offloaded_reduced(offered: Sequence[Offer], model: Model, previous: Plan | None) -> Plan | None:
    """An offloaded plan for after a loss, when not even the dense parts leave room for one full context."""
    if not has_experts(model):
        return None
    plan = place_reduced(offered, _with_expert_share(model, 0), previous)
    return _with_caches(plan, offered, model) if plan else None


def supersedes(plan: Plan, current: Plan) -> bool:
    """Whether an offloaded plan should end for `plan`, though that starts with empty caches."""
    gain = sum(stage.memory for stage in plan.stages) - sum(stage.memory for stage in current.stages)
    return current.offloaded and (
        not plan.offloaded
        or 4 * gain > sum(stage.expert_cache for stage in current.stages)  # as when another model has left
        or plan.model.adapter_bytes > current.model.adapter_bytes  # the caches leave a new adapter no room
    )


def _with_expert_share(model: Model, share: int) -> Model:
    """The model as if it were only its dense parts, the least cache, and `share` / SHARES of its experts."""

    def on_disk(experts: int) -> int:
        return experts - experts * share // SHARES

    def smaller(cost: Cost) -> Cost:
        return replace(
            cost,
            layer=cost.layer - on_disk(cost.experts),
            layers=tuple(replace(run, weights=run.weights - on_disk(run.experts)) for run in cost.layers),
            working=cost.working + cost.least_cache,
        )

    return replace(model, costs=tuple(smaller(cost) for cost in model.costs))


def _with_caches(plan: Plan, offered: Sequence[Offer], model: Model) -> Plan:
    """The plan for the whole model, in which a stage that can't hold its experts has a cache of them."""
    by_key = {offer.key: offer for offer in offered}

    def filled(stage: StagePlan) -> StagePlan:
        offer = by_key[stage.key]
        sizes = offer.sizes(model)
        resident = sizes.stage_bytes(stage.layers, plan.pages)
        if resident <= offer.free:
            return replace(stage, memory=resident)
        dense = resident - sizes.experts.over(stage.layers)
        return replace(stage, memory=offer.free, expert_cache=offer.free - dense)

    reason = f"{plan.reason}, with its experts on disk since nothing else fits"
    # A lower precision is never chosen unasked, but the user should know of it.
    precision = _resident_precision(offered, model)
    if precision:
        reason += f" (as :{precision} it would all be in memory)"
    stages = tuple(filled(stage) for stage in plan.stages)
    return replace(plan, model=model, stages=stages, reason=reason, offered=digest(offered))


def _resident_precision(offered: Sequence[Offer], model: Model) -> str | None:
    """The largest of the lower precisions at which the whole model fits in memory."""

    def weights(variant: Model) -> int:
        return sizes_of(variant, STORAGE_BACKEND).weights.total

    variants = [
        replace(model, precision=precision) for precision in model.precisions if precision != COMPACT_GGUF
    ]
    for variant in sorted(variants, key=weights, reverse=True):
        if weights(variant) < weights(model) and fits(offered, variant):
            return variant.precision
    return None
