"""Faults that end a plan and change what this node offers to the next."""

import traceback


class NodeFault(Exception):
    """The fault is this node's, so the next plan should do without it."""


class OutOfMemory(Exception):
    """The device has less memory than its budget said."""

    def __init__(self, device: str) -> None:
        super().__init__(f"{device} ran out of memory")
        self.device = device


def forget_locals(error: BaseException | None) -> None:
    """Clears the frames behind an error, which would keep a shard's memory for as long as the error is kept."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
