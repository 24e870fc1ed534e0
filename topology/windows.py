"""Sizes windowed layers' own pool of pages. For each context that the main pool holds, it holds a few windows.

Beside a node of protocol 1, the planner sees no layers in a record, so there is no such pool.
"""

from collections.abc import Iterable

from topology.state import Cost, Plan, pages_for

IN_FLIGHT_TOKENS = 1024  # a prompt's chunks on their way round the ring


def window_room(costs: Iterable[Cost]) -> int:
    """Returns windowed layers' pages for each context, or 0 if there are none.

    They hold one window for a running sequence, and one for the place where its next turn will resume.
    """
    window = max((layer.window for cost in costs for layer in cost.layers), default=0)
    return pages_for(2 * window + IN_FLIGHT_TOKENS) if window else 0


def window_pages(plan: Plan) -> int:
    """Returns the size of the pool, or 0 if it would be no smaller than the main one."""
    pages = max(plan.window_room, plan.pages * plan.window_room // pages_for(plan.model.context))
    return pages if pages < plan.pages else 0
