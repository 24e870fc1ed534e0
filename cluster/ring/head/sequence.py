"""The head's record of one job."""

from dataclasses import dataclass, replace

import numpy as np

from cluster.protocol.job import Job, Token
from cluster.ring.head.pages import page_key
from engines.batch import PAGE_TOKENS, Span, pages_for


@dataclass(frozen=True)
class Guess:
    token: int
    source: str
    estimate: float  # its source's own idea of its chance, if those before it hold


class Sequence:
    """Positions below `returned` have their KV on every stage; those up to `sent` are on their way.

    `guesses` continue `tokens`, and are sent like them. When one proves wrong, `sent` falls back to it
    and a new epoch begins. Frames of an earlier one only write KV that later frames write again.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self.prompt = len(job.tokens) - job.answered
        self.limit = len(job.tokens) + job.max_tokens
        self.tokens = list(job.tokens)
        self.guesses: list[Guess] = []
        self.run = 0  # how many rows its next frame should have, if guesses are worth sending
        self.epoch = 0
        self.told = job.score_from or len(job.tokens)  # the position of its next `Token`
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
        return max(0, len(self.tokens) - self.sent)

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
    def room(self) -> int:
        """The positions that its pages hold."""
        return len(self._pages) * PAGE_TOKENS

    @property
    def pages_short(self) -> int:
        return max(0, pages_for(len(self.tokens)) - len(self._pages))

    def line(self, start: int = 0, end: int | None = None) -> list[int]:
        """Its tokens and then its guesses, between two positions."""
        known = len(self.tokens)
        guesses = self.guesses[max(0, start - known) : None if end is None else max(0, end - known)]
        return self.tokens[start:end] + [guess.token for guess in guesses]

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
        self.slot = None
        self.sent = 0
        self.returned = 0
        self._pages = self._pages[:0]
        self.spoiled = False
        self.guesses = []
        self.run = 0

    def set_apart(self) -> None:
        """From now on its KV differs from that of the same tokens in a shorter sequence."""
        if not self._root.endswith(b"long"):
            self._root = self._root + b"long"
            self._keys = []

    def send(self, count: int) -> tuple[Span, list[int]]:
        assert self.slot is not None
        start = self.sent
        self.sent = self.sent + count
        self.run = 0
        wanted = max(0, min(count, self.sent - self.told + 1))  # a row tells of the position after it
        pages = self._pages[: pages_for(self.sent)]
        length = max(self.sent, len(self.tokens))
        span = Span(self.slot, start, count, pages, wanted, self.prompt, length, self.job.mix)
        return span, self.line(start, self.sent)

    def accept(self, token: Token) -> Token:
        """The token at `told`: a new one, or the score of one that it was given."""
        self.told += 1
        finish = "length" if self.told >= self.limit else ""
        if token.position == len(self.tokens):
            self.tokens.append(token.id)
            finish = "stop" if token.id in self.job.stop_tokens else token.finish or finish
            if self.guesses and self.guesses[0].token == token.id and not finish:
                del self.guesses[0]
            else:
                self.guesses.clear()
                if self.sent > token.position:
                    self.sent = self.returned = token.position
                    self.epoch += 1
        self.ended = bool(finish)
        return replace(token, finish=finish, cached=self.cached or 0)
