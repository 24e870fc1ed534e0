"""Proposes draft tokens with a small model that the head holds whole."""

import math

import numpy as np

from cluster.ring.head.draw import GREEDY_BELOW, log_sum_exp, sample
from cluster.ring.head.sequence import DraftToken, Sequence
from engines.batch import PAGE_TOKENS, Batch, Save, Span, pages_for
from engines.interface import Shard
from engines.kv_pools import LEAST_CELLS

CHUNK_TOKENS = 64  # the most that it reads in one step, since a returning frame waits for it


class DraftModel:
    """It keeps the KV of one sequence. A rejected token, or a chat's next turn, keeps the common prefix.

    It sees a window of the sequence. A long one loses its middle, half a context at a time. The first page
    stays, since models lean on it.
    """

    def __init__(self, shard: Shard, context: int, vocab_size: int, recurrent: bool = False) -> None:
        """`vocab_size` is the large model's. The two may be padded differently."""
        self._shard = shard
        self._context = context
        self._vocab_size = vocab_size
        self._pages = np.arange(pages_for(context), dtype=np.int32)
        self._recurrent = recurrent
        self._cells: dict[int, int] = {}  # by position: where its latest steps left a recurrent state
        self._cached: list[int] = []  # the tokens whose KV it has
        self._window: tuple[Sequence | None, int] = (None, 0)  # the last sequence, and the tokens cut from it
        self._compared = (
            0  # so many of `_cached` equal accepted tokens of that window, and need no second look
        )

    def behind(self, sequence: Sequence) -> int:
        """How many tokens it must read before it can propose one."""
        return self._window_length(sequence) - self._common_prefix(sequence)

    def step(self, sequence: Sequence) -> DraftToken | None:
        """Reads one chunk. If that reaches the sequence's end, it proposes the next token."""
        shard = self._shard
        start = self._common_prefix(sequence)
        length = self._window_length(sequence)
        end = min(start + CHUNK_TOKENS, length)
        tokens = self._window_tokens(sequence, start, end)
        self._cached[start:] = tokens
        span = Span(
            slot=0,
            position=start,
            count=end - start,
            pages=self._pages[: pages_for(end)],
            logit_rows=1 if end == length else 0,
            source_cell=self._cells.get(start, 0),
            saves=(Save(end, self._take_cell(start, end)),),
        )
        hidden = shard.forward([min(token, shard.vocab_size - 1) for token in tokens], Batch((span,)))
        if not span.logit_rows:
            return None

        settings = sequence.job.sampling
        logits = shard.logits(hidden)[0, : self._vocab_size]
        token = sample(logits, settings, sequence.length_with_drafts)
        if token is None:
            raise ValueError("its output is not a number")
        source = "model" if settings.temperature < GREEDY_BELOW else "sampled model"
        probability = math.exp(logits[token] - log_sum_exp(logits))
        return DraftToken(token, source, estimate=0.25 + 0.74 * probability)

    def _take_cell(self, start: int, end: int) -> int:
        """Finds a cell for the state at `end`. The last state that follows only accepted tokens always stays."""
        cells = {position: cell for position, cell in self._cells.items() if position <= start}
        if len(cells) == LEAST_CELLS:
            accepted = self._last_state(self._compared)
            del cells[min(cells.keys() - {accepted})]
        cells[end] = min(set(range(LEAST_CELLS)).difference(cells.values()))
        self._cells = cells
        return cells[end]

    def _last_state(self, limit: int) -> int:
        return max((position for position in self._cells if position <= limit), default=0)

    def _cut(self, sequence: Sequence) -> int:
        """How many tokens the window leaves out, after its first page."""
        half = (self._context - PAGE_TOKENS) // 2
        return max(0, math.ceil((sequence.length_with_drafts - self._context) / half)) * half

    def _window_length(self, sequence: Sequence) -> int:
        return sequence.length_with_drafts - self._cut(sequence)

    def _window_tokens(self, sequence: Sequence, start: int, end: int) -> list[int]:
        cut = self._cut(sequence)
        first_page = sequence.tokens_with_drafts(start, min(end, PAGE_TOKENS))
        return first_page + sequence.tokens_with_drafts(max(start, PAGE_TOKENS) + cut, end + cut)

    def _common_prefix(self, sequence: Sequence) -> int:
        """How much of its KV serves this sequence. The last token is always read again, for its logits."""
        cut = self._cut(sequence)
        if self._window != (sequence, cut):
            self._window = (sequence, cut)
            self._compared = 0
        limit = min(self._window_length(sequence) - 1, len(self._cached))
        common = min(self._compared, limit)
        while common < limit and self._window_tokens(sequence, common, common + 1)[0] == self._cached[common]:
            common += 1
        self._compared = min(common, max(0, len(sequence.tokens) - cut))
        return self._last_state(common) if self._recurrent else common
