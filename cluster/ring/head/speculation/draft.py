"""Guesses with a small model that the head holds whole."""

import math

import numpy as np

from cluster.protocol.job import Sampling
from cluster.ring.head.sampling import GREEDY_BELOW, log_total, sample
from cluster.ring.head.sequence import Guess
from engines.batch import PAGE_TOKENS, Batch, Span, pages_for
from engines.interface import Shard

CHUNK_TOKENS = 64  # the most that it reads in one step, since a returning frame waits for it


class Draft:
    """It keeps the KV of one line of tokens. A wrong guess, or a chat's next turn, keeps what they share."""

    def __init__(self, shard: Shard, context: int, vocab_size: int) -> None:
        """`vocab_size` is the large model's. The two may be padded differently."""
        self._shard = shard
        self._context = context
        self._vocab_size = vocab_size
        self._pages = np.arange(pages_for(context), dtype=np.int32)
        self._held: list[int] = []

    def behind(self, line: list[int]) -> int:
        """The tokens that it must read before it can guess."""
        window = self._window(line)
        return len(window) - self._shared(window)

    def step(self, line: list[int], settings: Sampling) -> Guess | None:
        """Reads on. Once it has read the whole line, it guesses the next token."""
        window = self._window(line)
        shard = self._shard
        start = self._shared(window)
        self._held = window[: start + CHUNK_TOKENS]
        end = len(self._held)
        tokens = [min(token, shard.vocab_size - 1) for token in self._held[start:]]
        span = Span(0, start, end - start, self._pages[: pages_for(end)], int(end == len(window)))
        hidden = shard.forward(shard.embed(tokens), Batch((span,)))
        if not span.logit_rows:
            return None
        logits = shard.logits(hidden).numpy()[0, : self._vocab_size]
        token = sample(logits, settings, len(line))
        if token is None:
            raise ValueError("its output is not a number")
        source = "draft" if settings.temperature < GREEDY_BELOW else "sampled draft"
        return Guess(token, source, 0.25 + 0.74 * math.exp(logits[token] - log_total(logits)))

    def _window(self, line: list[int]) -> list[int]:
        """A long line loses its middle, half a context at a time. Its first page stays, since models lean on it."""
        half = (self._context - PAGE_TOKENS) // 2
        cut = max(0, -(-(len(line) - self._context) // half)) * half
        return line[:PAGE_TOKENS] + line[PAGE_TOKENS + cut :] if cut else line

    def _shared(self, window: list[int]) -> int:
        most = min(len(window) - 1, len(self._held))  # the last token is always read again, for its logits
        start = max(0, most - CHUNK_TOKENS)  # lines mostly part near their end
        if self._held[:start] != window[:start]:
            start = 0
        return next((index for index in range(start, most) if self._held[index] != window[index]), most)
