"""What the stores of models and adapters ask of other nodes."""

from dataclasses import dataclass
from typing import Protocol

from cluster.models.store import Copies
from topology.state import Model


@dataclass(frozen=True)
class PartSet:
    """Names a part store in the same way on every node. An adapter's goes by its revision alone."""

    revision: str
    model: str = ""
    precision: str = ""

    @property
    def is_adapter(self) -> bool:
        return not self.precision


class PeerFiles(Protocol):
    """Other nodes' files. Failures are ModelErrors."""

    def read(self, model: Model, name: str, offset: int, length: int, keep: bool) -> bytearray:
        """Reads a range of one of the model's original files, through any peer that can."""

    def copies(self, parts: PartSet, part: str) -> Copies:
        """Returns each peer's copy of a converted part. Nothing is asked of a peer until its copy is read."""
