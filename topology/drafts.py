"""A draft model is part of the model that it guesses for: the head holds it whole."""

from dataclasses import replace

from topology.settling import PRECISIONS
from topology.state import PAGE_TOKENS, Model

DRAFT_CONTEXT = 4096  # beyond this, reading its KV would cost a small model more than its weights


def set_draft(model: Model, asked: str, draft: Model | None) -> Model:
    """The model with this draft in place of any that it had."""
    drafts = () if draft is None else (_settled(draft, model),)
    costs = tuple(
        replace(c, head=c.head - _bytes(model.drafts, c.backend) + _bytes(drafts, c.backend))
        for c in model.costs
    )
    return replace(model, ask=replace(model.ask, draft=asked), drafts=drafts, costs=costs)


def _settled(draft: Model, model: Model) -> Model:
    precision = draft.ask.precision or ("q8" if draft.own_precision in PRECISIONS else draft.own_precision)
    context = max(2 * PAGE_TOKENS, min(DRAFT_CONTEXT, draft.max_context, model.max_context))
    costs = tuple(cost for cost in draft.costs if cost.precision == precision)
    return replace(draft, precision=precision, context=context, costs=costs)


def _bytes(drafts: tuple[Model, ...], backend: str) -> int:
    """It works between the model's frames, in the same working space."""
    total = 0
    for draft in drafts:
        cost = draft.cost(backend)
        total += cost.head + draft.layers * (cost.layer + -(-draft.context // PAGE_TOKENS) * cost.page)
    return total
