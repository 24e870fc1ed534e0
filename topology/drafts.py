"""A draft model is part of the model that it proposes tokens for: the head holds it whole."""

from collections.abc import Sequence
from dataclasses import replace

from topology.layers import recorded_draft_bytes
from topology.settling import PRECISIONS
from topology.state import PAGE_TOKENS, Cost, Model

DRAFT_CONTEXT = 4096  # beyond this, reading its KV would cost a small model more than its weights


def set_draft(model: Model, asked: str, draft: Model | None) -> Model:
    """The model with this draft in place of any that it had."""
    drafts = () if draft is None else (_settled(draft, model),)
    costs = tuple(
        replace(cost, head=cost.head - _bytes(model.drafts, cost) + _bytes(drafts, cost))
        for cost in model.costs
    )
    return replace(model, ask=replace(model.ask, draft=asked), drafts=drafts, costs=costs)


def _settled(draft: Model, model: Model) -> Model:
    precision = draft.ask.precision or ("q8" if draft.own_precision in PRECISIONS else draft.own_precision)
    context = max(2 * PAGE_TOKENS, min(DRAFT_CONTEXT, draft.max_context, model.max_context))
    costs = tuple(cost for cost in draft.costs if cost.precision == precision)
    return replace(draft, precision=precision, context=context, costs=costs, mmproj=())


def _bytes(drafts: Sequence[Model], cost: Cost) -> int:
    return sum(recorded_draft_bytes(draft, cost.backend) for draft in drafts)
