"""What the planner knows of each backend. A new backend needs one line in FRAME_TOKENS."""

from collections.abc import Iterable

from topology.state import FALLBACK_BACKEND, Device

# The most rows in a frame, for which a backend's working space is counted. A record lists its costs in this
# order. Protocol 1 takes the first that is not the core's for torch's, so those two stay first.
FRAME_TOKENS = {
    "core": 128,
    "torch": 512,
    "ggml": 512,
    "mlx": 512,
}

# It reads weights as they are stored, so its sizes are also those on disk.
STORAGE_BACKEND = "core"
PROTOCOL_1_BACKENDS = (STORAGE_BACKEND, FALLBACK_BACKEND)


def frame_tokens(devices: Iterable[Device]) -> int:
    """The most rows in a frame that passes through all of these devices. A later release may add backends."""
    return min(FRAME_TOKENS.get(device.backend, FRAME_TOKENS[FALLBACK_BACKEND]) for device in devices)
