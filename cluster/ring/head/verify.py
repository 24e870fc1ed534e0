"""Reads a returned frame: each sequence's tokens, up to its first wrong guess."""

import logging
from dataclasses import dataclass, field

from torch import Tensor

from cluster.protocol.errors import RequestError
from cluster.protocol.job import Token
from cluster.ring.head.sampler import Logits, Sampler
from engines.backends.devices import is_out_of_memory
from engines.interface import LOGIT_ROWS, Shard

log = logging.getLogger(__name__)


@dataclass
class Verdict:
    """One span's rows, and what came of them."""

    chooser: Sampler | None  # None for a sentence model
    rows: range  # among those that returned
    position: int  # that its first row tells of
    assumed: list[int]  # the tokens from there on, as its later rows took them to be
    tokens: list[Token] = field(default_factory=list)
    fault: RequestError | None = None


def judge(shard: Shard, hidden: Tensor | None, verdicts: list[Verdict]) -> None:
    rows = [row for verdict in verdicts for row in verdict.rows]
    block: dict[int, Logits] = {}

    def logits(row: int) -> Logits:
        if row not in block:
            if hidden is None:
                raise ValueError("the frame returned without hidden states")
            block.clear()
            some = rows[rows.index(row) :][:LOGIT_ROWS]
            chosen = hidden if len(some) == len(hidden) else hidden[some]
            block.update(zip(some, shard.logits(chosen).numpy(), strict=True))
        return block[row]

    for verdict in verdicts:
        try:
            for index, row in enumerate(verdict.rows):
                if verdict.chooser:
                    token = verdict.chooser.token(logits(row), verdict.position + index)
                else:
                    token = Token(0, verdict.position, vector=tuple(logits(row).tolist()))
                verdict.tokens.append(token)
                if token.finish or verdict.assumed[index : index + 1] != [token.id]:
                    break
        except RequestError as error:
            verdict.fault = error
        except Exception as error:  # it costs this sequence, not the deployment
            if is_out_of_memory(error):
                raise
            log.exception("Sampling failed")
            verdict.fault = RequestError(f"sampling failed: {error}")
