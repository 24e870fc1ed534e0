"""Faults that end a plan and change what this node offers to the next."""


class NodeFault(Exception):
    """The fault is this node's, so the next plan should do without it."""


class OutOfMemory(Exception):
    """The device has less memory than its budget said."""

    def __init__(self, device: str) -> None:
        super().__init__(f"{device} ran out of memory")
        self.device = device
