"""Ranks the devices that passed, and keeps one backend for each physical GPU."""

from collections.abc import Iterable

from cluster.machine.choice.trials import Passed
from engines.backends.interface import Measurement

# Devices are compared on an 8B model at q4, with four tokens of prompt for each token of an answer.
MODEL_BYTES = 4.5e9
MODEL_LAYERS = 32
PROMPT_TOKENS = 4


def token_seconds(speed: Measurement) -> float:
    decode = MODEL_BYTES / speed.q4 + MODEL_LAYERS * speed.layer_seconds
    return decode + PROMPT_TOKENS * MODEL_BYTES / speed.prompt


def fastest_of_each(passed: Iterable[Passed]) -> list[Passed]:
    """Returns each device on its fastest backend, in the order of their names."""
    kept: list[Passed] = []
    for candidate in sorted(passed, key=lambda each: token_seconds(each.speed)):
        if not any(candidate.device == other.device or is_same_gpu(candidate, other) for other in kept):
            kept.append(candidate)
    return sorted(kept, key=lambda each: (len(each.device), each.device))


def is_same_gpu(one: Passed, other: Passed) -> bool:
    """Says whether two names may be one GPU. In doubt they are, since its memory must not count twice."""
    first = one.accelerator
    second = other.accelerator
    if not (first and second):
        return False
    if _kind(one) == _kind(other):
        return one.device == other.device
    if first.pci_address and second.pci_address:
        return first.pci_address.lower() == second.pci_address.lower()
    if first.uuid is None and second.uuid is None:
        return True
    # A Vulkan driver adds its own name to the maker's.
    shorter, longer = sorted((first.description.casefold(), second.description.casefold()), key=len)
    return shorter in longer


def _kind(passed: Passed) -> str:
    return passed.device.partition(":")[0]
