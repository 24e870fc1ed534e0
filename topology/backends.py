"""What the planner knows of each backend. A new backend needs one line in FRAME_TOKENS."""

from collections.abc import Iterable

from topology.state import Device

# The most rows in a frame, for which a backend's working space is counted. Backends that need more
# memory for the same model come later.
FRAME_TOKENS = {
    "core": 128,
    "torch": 512,
}

# It reads weights as they are stored, so its sizes are also those on disk.
STORAGE_BACKEND = "core"


def common_backend(devices: Iterable[Device]) -> str:
    """The backend whose sizes stand for all of these devices: the one that needs the most memory."""
    return max((device.backend for device in devices), key=list(FRAME_TOKENS).index, default=STORAGE_BACKEND)


def frame_tokens(devices: Iterable[Device]) -> int:
    """The most rows in a frame that passes through all of these devices."""
    return min(FRAME_TOKENS[device.backend] for device in devices)
