"""A GGUF as the precision `gguf` holds it: only the types that first had kernels keep their own size."""

from dataclasses import replace

from torch import Tensor

from engines.formats.checkpoint import Checkpoint
from engines.precision import GgufType

# Stored parts and nodes of protocol 1 depend on the exceptions, so they never change.
LATER_TYPES = frozenset(GgufType) - {GgufType.Q4_K, GgufType.Q5_K, GgufType.Q6_K}


def has_later_types(checkpoint: Checkpoint) -> bool:
    return any(entry.dtype in LATER_TYPES for entry in checkpoint.entries.values())


class FirstTypesOnly:
    """The same checkpoint, but each later type goes by a name that has no kernel, and so is held as q8."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.entries = {
            name: replace(entry, dtype=f"unpacked {entry.dtype}") if entry.dtype in LATER_TYPES else entry
            for name, entry in checkpoint.entries.items()
        }

    def rows(self, name: str, start: int, end: int, keep: bool = False) -> Tensor:
        return self._checkpoint.rows(name, start, end, keep)

    def raw_rows(self, name: str, start: int, end: int) -> Tensor:
        return self._checkpoint.raw_rows(name, start, end)
