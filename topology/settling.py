"""Chooses the precision and context that the user left open, and explains a model that won't fit."""

from collections.abc import Sequence
from dataclasses import replace

from topology.auto import by_speed, choose
from topology.offload import has_experts, place_somehow
from topology.placement import DoesNotFit, Offer, place
from topology.sizes import show_bytes
from topology.state import PAGE_TOKENS, Model, Plan

LEAST_CONTEXT = 4096
CONTEXT_STEP = 256
PRECISIONS = ("f32", "bf16", "q8", "q4")  # largest first


def settle(offered: Sequence[Offer], model: Model) -> Model:
    """The result may still not fit."""
    if model.settled:
        return model
    if not model.ask.precision and model.own_precision not in PRECISIONS:  # a GGUF stays as it is
        return _with_context(offered, replace(model, precision=model.own_precision))
    if not model.ask.precision:
        accelerators = [offer for offer in offered if offer.device.accelerator]
        own = _with_context(accelerators, replace(model, precision=model.own_precision))
        if _fits(accelerators, own):
            return own
    return _with_context(offered, replace(model, precision=model.ask.precision or "q8"))


def explain(offered: Sequence[Offer], model: Model, verdict: DoesNotFit) -> str:
    """`verdict` is from `place_somehow`."""

    def fits(other: Model) -> bool:
        return isinstance(place_somehow(offered, other), Plan)

    even = ", even with its experts on disk" * has_experts(model)
    text = (
        f"{model.name}:{model.precision} with a context of {model.context} does not fit{even}: it needs "
        f"{show_bytes(verdict.needed)} ({verdict.needed} bytes) and the cluster has "
        f"{show_bytes(verdict.available)} ({verdict.available} bytes) free"
    )
    if model.unsplittable:
        text += f", and all of it must be on one device: {model.unsplittable}"
    elif verdict.needed <= verdict.available:
        text += ", in pieces that whole layers can't fill"
    smaller = (
        PRECISIONS[PRECISIONS.index(model.precision) + 1 :] if model.precision in PRECISIONS else ("q4",)
    )
    shorter = [model.context >> shift for shift in range(1, 12) if model.context >> shift >= CONTEXT_STEP]
    options = [
        next((f"as :{p}" for p in smaller if fits(replace(model, precision=p))), None),
        next((f"with --context {c}" for c in shorter if fits(replace(model, context=c))), None),
    ]
    fitting = " or ".join(filter(None, options))
    if fitting:
        return f"{text}. It would fit {fitting}, or with another node."
    return f"{text}. Add a node, or raise --memory."


def _fits(offered: Sequence[Offer], model: Model) -> bool:
    return not isinstance(place(offered, model), DoesNotFit)


def _with_context(offered: Sequence[Offer], model: Model) -> Model:
    """The model's own, lowered until KV takes half of the memory that the weights leave."""
    if model.ask.context:
        return replace(model, context=model.ask.context)
    least = replace(model, context=min(model.max_context, LEAST_CONTEXT))
    # A longer context is no reason to spill onto a spare device, or onto a slow one.
    main = [offer for offer in offered if not offer.device.spare]
    devices = main if _fits(main, least) else offered
    if by_speed(offered, model) and isinstance(plan := choose(offered, least), Plan):
        devices = _fast_enough(offered, plan)
    elif model.unsplittable:
        devices = sorted(devices, key=lambda offer: offer.free)[-1:]
    cost = model.cost("core" if all(offer.device.backend == "core" for offer in devices) else "torch")
    left = sum(offer.free - cost.working for offer in devices) - cost.head - model.layers * cost.layer
    tokens = left // 2 // max(1, model.layers * cost.page) * PAGE_TOKENS
    context = model.max_context if tokens >= model.max_context else tokens // CONTEXT_STEP * CONTEXT_STEP
    longer = replace(model, context=context)
    return longer if context > least.context and _fits(devices, longer) else least


def _fast_enough(offered: Sequence[Offer], plan: Plan) -> list[Offer]:
    """The plan's devices. One that speed has left with few layers counts for only that much of its memory."""
    known = {offer.key: offer for offer in offered}
    shares = {known[stage.node, stage.device]: stage.memory for stage in plan.stages}
    fullest = max(memory / offer.free for offer, memory in shares.items())
    return [
        replace(offer, free=min(offer.free, int(2 * memory / fullest))) for offer, memory in shares.items()
    ]
