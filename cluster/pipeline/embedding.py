"""Turns texts into a sentence model's vectors."""

from collections.abc import Sequence
from dataclasses import dataclass

from cluster.models.library import Library
from cluster.peers.roster import Roster
from cluster.pipeline.attempts import Attempts


@dataclass(frozen=True)
class Embeddings:
    model: str
    vectors: tuple[tuple[float, ...], ...]  # each of length 1
    tokens: int


class Embedder:
    def __init__(self, roster: Roster, library: Library, attempts: Attempts) -> None:
        self._roster, self._library, self._attempts = roster, library, attempts

    async def embed(
        self,
        model: str,
        inputs: Sequence[str | tuple[int, ...]],
        truncate: bool = False,
        dimensions: int | None = None,
    ) -> Embeddings:
        """An empty `model` is the first sentence model. Without `truncate`, a long input raises ContextExceeded."""
        raise NotImplementedError
