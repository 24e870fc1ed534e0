"""Samples a frame that has returned, and verifies its draft tokens against what was sampled."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from cluster.protocol.errors import RequestError
from cluster.protocol.job import Token
from cluster.ring.head.sampler import Logits, Sampler
from engines.buffers import HiddenStates
from engines.interface import LOGIT_ROWS, Shard

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Verification:
    """One span's rows, and what came of them."""

    sampler: Sampler | None  # None for a sentence model
    rows: range  # among those that returned
    position: int  # that its first row predicts
    assumed: list[int]  # the tokens from there on, as its later rows took them to be
    tokens: list[Token] = field(default_factory=list)
    fault: RequestError | None = None


class _LazyLogits:
    """Computes logits a block of rows at a time, since all of a scored prompt's would not fit in memory."""

    def __init__(self, shard: Shard, hidden: HiddenStates | None, rows: list[int]) -> None:
        self._shard = shard
        self._hidden = hidden
        self._rows = rows
        self._block: dict[int, Logits] = {}

    def of(self, row: int) -> Logits:
        if row not in self._block:
            if self._hidden is None:
                raise ValueError("the frame returned without hidden states")
            self._block.clear()
            first = self._rows.index(row)
            rows = self._rows[first : first + LOGIT_ROWS]
            hidden = self._hidden if len(rows) == self._hidden.rows else self._hidden.take(rows)
            logits = self._shard.logits(hidden)
            for index, each in enumerate(rows):
                self._block[each] = logits[index]
        return self._block[row]


def verify(
    shard: Shard,
    hidden: HiddenStates | None,
    verifications: list[Verification],
    is_out_of_memory: Callable[[Exception], bool],
) -> None:
    """Fills in each one's tokens, up to and including the first that differs from the token that was assumed."""
    logits = _LazyLogits(shard, hidden, [row for each in verifications for row in each.rows])
    for verification in verifications:
        try:
            _sample_rows(verification, logits)
        except RequestError as error:
            verification.fault = error
        except Exception as error:  # it costs this sequence, not the deployment
            if is_out_of_memory(error):
                raise
            log.exception("Sampling failed")
            verification.fault = RequestError(f"sampling failed: {error}")


def _sample_rows(verification: Verification, logits: _LazyLogits) -> None:
    for index, row in enumerate(verification.rows):
        if verification.sampler:
            token = verification.sampler.token(logits.of(row), verification.position + index)
        else:
            token = Token(0, verification.position, vector=tuple(logits.of(row).tolist()))
        verification.tokens.append(token)
        if token.finish or verification.assumed[index : index + 1] != [token.id]:
            return
