"""Counts a machine's memory once, however many nodes run on it."""

from collections.abc import Iterable
from dataclasses import replace

from topology.state import Device


def share(device: Device, others: Iterable[Device]) -> Device:
    """`device`, whose budget is all that its pool offers, cut to its share beside `others`."""
    if device.fixed:
        return device
    neighbours = [other for other in others if other.pool == device.pool]
    left = device.budget - sum(other.budget for other in neighbours if other.fixed)
    return replace(device, budget=max(0, left) // (1 + sum(not other.fixed for other in neighbours)))
