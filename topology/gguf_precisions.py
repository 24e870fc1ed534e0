"""The two precisions at which a GGUF keeps its own types.

A precision is part of the key of stored parts, of peers' copies and of costs, so the two never mix.
"""

from collections.abc import Sequence
from dataclasses import replace

from topology.state import COMPACT_GGUF, Q8_KV_MARK, Model, NodeState

# Types that protocol 1 has no kernel for are held as q8. It is every GGUF's `own_precision`, because a
# coordinator of that protocol settles on that.
GGUF = "gguf"
COMPACT_PROTOCOL = 2


def with_common_precisions(group: Sequence[NodeState], model: Model) -> Model:
    """Takes the compact precision from a model that has yet to choose, unless the whole group can hold it."""
    if model.precision or model.ask.precision or all(node.protocol >= COMPACT_PROTOCOL for node in group):
        return model
    compact = (COMPACT_GGUF, COMPACT_GGUF + Q8_KV_MARK)
    return replace(model, costs=tuple(cost for cost in model.costs if cost.precision not in compact))


def kept_precision(model: Model) -> str:
    """The precision at which a model that is quantized already stays as it is."""
    return COMPACT_GGUF if COMPACT_GGUF in model.precisions else model.own_precision


def shown_precision(precision: str) -> str:
    """The name that the API gives a precision."""
    return GGUF if precision == COMPACT_GGUF else precision
