"""Counts a machine's memory once, however many nodes run on it."""

from collections.abc import Iterable
from dataclasses import replace

from topology.state import Device


def share(device: Device, others: Iterable[Device]) -> Device:
    """Cuts the budget of `device`, which is all that its pool offers, to its share beside `others`."""
    if device.fixed:
        return device
    neighbours = [other for other in others if other.pool == device.pool]
    left = device.budget - sum(other.budget for other in neighbours if other.fixed)
    sharing = [other for other in neighbours if not other.fixed]
    return replace(device, budget=max(0, left) // (1 + len(sharing)))
