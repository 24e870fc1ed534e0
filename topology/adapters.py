"""What adapters take of a device's memory."""

from collections.abc import Iterable

from topology.state import Adapter, Fitting, Plan


def held_bytes(adapter: Adapter, precision: str) -> int:
    """For one layer, on a base of that precision."""
    return adapter.layer_bytes * (2 if precision == "f32" else 1)


def unreserved_bytes(plan: Plan, index: int, fittings: Iterable[Fitting]) -> int:
    """What a stage's adapters take beyond the stage's own `memory`."""
    return sum(fitting.memory for fitting in fittings if (fitting.plan, fitting.stage) == (plan.id, index))
