"""The head's record of one job."""

import numpy as np

from cluster.pipeline.job import Job, Token
from cluster.pipeline.pages import page_key
from engines.batch import PAGE_TOKENS, Span, pages_for


class Sequence:
    """Positions below `returned` have their KV on every stage; those up to `sent` are on their way."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.prompt = len(job.tokens) - job.answered
        self.tokens = list(job.tokens)
        self.slot: int | None = None  # None while it waits
        self.sent = self.returned = 0
        self.cached: int | None = None  # set when it first runs
        self.ended = False
        self.failed = False  # by its own fault; it has ended too
        self.spoiled = False  # a frame failed, so it starts again once its others have returned
        self.alone_until = 0  # positions below this were in that frame, and now travel alone
        self._root = repr(job.mix).encode()  # an adapter changes the KV
        self._keys: list[bytes] = []
        self._pages = np.empty(0, dtype=np.int32)  # replaced, never changed: frames hold views of it

    @property
    def unsent(self) -> int:
        return len(self.tokens) - self.sent

    @property
    def in_flight(self) -> bool:
        return self.sent > self.returned

    @property
    def decoding(self) -> bool:
        return len(self.tokens) > len(self.job.tokens) and len(self.tokens) - self.returned == 1

    @property
    def pages(self) -> list[int]:
        return list(self._pages.tolist())

    @property
    def pages_short(self) -> int:
        return pages_for(len(self.tokens)) - len(self._pages)

    def page(self, index: int) -> int:
        return int(self._pages[index])

    def key(self, index: int) -> bytes:
        for page in range(len(self._keys), index + 1):
            tokens = self.tokens[page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS]
            self._keys.append(page_key(self._keys[-1] if page else self._root, tokens))
        return self._keys[index]

    def add_pages(self, pages: list[int]) -> None:
        self._pages = np.concatenate([self._pages, np.array(pages, dtype=np.int32)])

    def reset(self) -> None:
        self.slot, self.sent, self.returned, self._pages = None, 0, 0, self._pages[:0]
        self.spoiled = False

    def set_apart(self) -> None:
        """From now on its KV differs from that of the same tokens in a shorter sequence."""
        if not self._root.endswith(b"long"):
            self._root, self._keys = self._root + b"long", []

    def send(self, count: int) -> tuple[Span, list[int]]:
        assert self.slot is not None
        start, self.sent = self.sent, self.sent + count
        pages = self._pages[: pages_for(self.sent)]
        span = Span(
            self.slot, start, count, pages, int(not self.unsent), self.prompt, len(self.tokens), self.job.mix
        )
        return span, self.tokens[start : self.sent]

    def accept(self, token: int) -> Token:
        self.tokens.append(token)
        full = len(self.tokens) - len(self.job.tokens) >= self.job.max_tokens
        finish = "stop" if token in self.job.stop_tokens else "length" if full else ""
        self.ended = bool(finish)
        return Token(token, len(self.tokens) - 1, finish, self.cached or 0)
