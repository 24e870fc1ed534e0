"""Chooses the precision and context that the user left open, and explains a model that won't fit."""

import bisect
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from topology.auto import by_speed, choose
from topology.gguf_precisions import kept_precision, shown_precision
from topology.layers import ModelSizes, most_stages
from topology.offload import has_experts, place_somehow
from topology.placement import DoesNotFit, Offer, common_sizes, fits, main_offers
from topology.sizes import show_bytes
from topology.state import PAGE_TOKENS, Model, Plan
from topology.windows import window_room

LEAST_CONTEXT = 4096
CONTEXT_STEP = 256
PRECISIONS = ("f32", "bf16", "q8", "q4")  # largest first


def settle(offered: Sequence[Offer], model: Model) -> Model:
    """The model with its precision and context chosen. It may still not fit."""
    if model.settled:
        return model
    asked = model.ask.precision
    if asked and (model.ask.context or model.precisions == [asked]):
        return _with_context(offered, replace(model, precision=asked))
    default = _within_reach_of_q4(offered, _default(offered, model))
    return _at_precision(offered, default, asked) if asked else default


def _within_reach_of_q4(offered: Sequence[Offer], default: Model) -> Model:
    """The model with no longer a context than q4 has room for on its own devices.

    q4 will get at least this context, and must not take in a spare or slow device for that.
    """
    if default.ask.context or default.precision not in PRECISIONS:
        return default
    least = replace(default, precision="q4", context=min(default.context, LEAST_CONTEXT))
    devices = _devices_for_context(offered, least)
    contexts = range(least.context, default.context + 1, CONTEXT_STEP)
    fitting = bisect.bisect_left(
        contexts, True, key=lambda context: not fits(devices, replace(least, context=context))
    )
    return replace(default, context=contexts[fitting - 1]) if 0 < fitting < len(contexts) else default


def _at_precision(offered: Sequence[Offer], default: Model, precision: str) -> Model:
    """The model at another precision than its default, with no smaller a context than any larger one has.

    Each precision's context follows from its own devices, and a smaller one may need fewer. So the contexts are
    taken in turn, from the default's outwards.
    """
    names = dict.fromkeys(
        [*(name for name in PRECISIONS if name in default.precisions), default.precision, precision]
    )
    ladder = sorted(
        names, key=lambda name: -common_sizes(offered, replace(default, precision=name)).weights.total
    )
    start = ladder.index(default.precision)
    end = ladder.index(precision)
    step = 1 if end > start else -1
    last = default
    for index in range(start + step, end + step, step):
        own = _with_context(offered, replace(default, precision=ladder[index], context=0))
        kept = replace(own, context=last.context)
        is_out_of_order = own.context < last.context if end > start else own.context > last.context
        last = kept if is_out_of_order and fits(offered, kept) else own
    return last


def _default(offered: Sequence[Offer], model: Model) -> Model:
    if model.own_precision not in PRECISIONS:  # a GGUF stays as it is
        return _with_context(offered, replace(model, precision=kept_precision(model)))
    accelerators = [offer for offer in offered if offer.device.accelerator]
    own = _with_context(accelerators, replace(model, precision=model.own_precision))
    if fits(accelerators, own):
        return own
    return _with_context(offered, replace(model, precision="q8"))


def explain(offered: Sequence[Offer], model: Model, refusal: DoesNotFit) -> str:
    """Puts a refusal from `place_somehow` into words, with what would fit."""
    even = ", even with its experts on disk" if has_experts(model) else ""
    text = (
        f"{model.name}:{shown_precision(model.precision)} with a context of {model.context} "
        f"does not fit{even}: it needs {show_bytes(refusal.needed)} ({refusal.needed} bytes) and the cluster has "
        f"{show_bytes(refusal.available)} ({refusal.available} bytes) free"
    )
    first, end = max(pairwise(common_sizes(offered, model).boundaries), key=lambda run: run[1] - run[0])
    if model.unsplittable and most_stages(model) == 1:
        text += f", and all of it must be on one device: {model.unsplittable}"
    elif end - first > 1:
        text += f", and layers {first} to {end - 1} must be on one device: {model.unsplittable}"
    elif refusal.needed <= refusal.available:
        text += ", in pieces that whole layers can't fill"
    remedies = _remedies(offered, model)
    if remedies:
        return f"{text}. It would fit {' or '.join(remedies)}, or with another node."
    return f"{text}. Add a node, or raise --memory."


def _remedies(offered: Sequence[Offer], model: Model) -> list[str]:
    """The largest precision that would fit, and the longest context that would."""
    remedies = []
    lower = PRECISIONS[PRECISIONS.index(model.precision) + 1 :] if model.precision in PRECISIONS else ("q4",)
    for precision in lower:
        if isinstance(place_somehow(offered, replace(model, precision=precision)), Plan):
            remedies.append(f"as :{precision}")
            break
    for halvings in range(1, 12):
        context = model.context >> halvings
        if context >= CONTEXT_STEP and isinstance(
            place_somehow(offered, replace(model, context=context)), Plan
        ):
            remedies.append(f"with --context {context}")
            break
    return remedies


def _with_context(offered: Sequence[Offer], model: Model) -> Model:
    """The model with its own context, lowered until KV takes half of the memory that the weights leave."""
    if model.ask.context:
        return replace(model, context=model.ask.context)
    least = replace(model, context=min(model.max_context, LEAST_CONTEXT))
    devices = _devices_for_context(offered, least)
    # Working space grows with the context. The least one's gives a bound, and that bound's is enough.
    bound = max(least.context, _affordable_context(devices, model, working_for=least.context))
    context = _affordable_context(devices, model, working_for=bound)
    while context > least.context:
        longer = replace(model, context=context)
        if fits(devices, longer):
            return longer
        if not model.unsplittable:
            break
        context = context // 2 // CONTEXT_STEP * CONTEXT_STEP  # its KV can't be spread over all that memory
    return least


def _affordable_context(devices: Sequence[Offer], model: Model, working_for: int) -> int:
    """The context whose KV takes half of what is left by the weights, and by that context's working space."""
    sizes = common_sizes(devices, model)
    working = common_sizes(devices, replace(model, context=working_for)).working
    free = sum(offer.free - working for offer in devices)
    left = free - sizes.head - sizes.layer_bytes(range(model.layers), pages=0)
    tokens = _context_pages(left // 2, sizes, window_room(model.costs)) * PAGE_TOKENS
    return model.max_context if tokens >= model.max_context else tokens // CONTEXT_STEP * CONTEXT_STEP


def _context_pages(kv_bytes: int, sizes: ModelSizes, room: int) -> int:
    """The most pages of context whose KV takes so many bytes. Windowed layers stop growing at `room` pages."""
    windowed = sum(layer.page for layer in sizes.layers if layer.window)
    past_the_windows = (kv_bytes - room * windowed) // max(1, sizes.page.total - windowed)
    return max(kv_bytes // max(1, sizes.page.total), past_the_windows)


def _devices_for_context(offered: Sequence[Offer], least: Model) -> Sequence[Offer]:
    """The devices whose memory counts. A longer context is no reason to use a spare device, or a slow one."""
    if by_speed(offered, least):
        plan = choose(offered, least)
        if isinstance(plan, Plan):
            return _fast_enough(offered, plan)
    main = main_offers(offered)
    devices = main if fits(main, least) else offered
    if least.unsplittable and most_stages(least) == 1:
        return sorted(devices, key=lambda offer: offer.free)[-1:]
    return devices


def _fast_enough(offered: Sequence[Offer], plan: Plan) -> list[Offer]:
    """The plan's devices. One that speed has left with few layers counts for only that much of its memory."""
    known = {offer.key: offer for offer in offered}
    shares = {known[stage.key]: stage.memory for stage in plan.stages}
    fullest = max(memory / offer.free for offer, memory in shares.items())
    return [
        replace(offer, free=min(offer.free, int(2 * memory / fullest))) for offer, memory in shares.items()
    ]
