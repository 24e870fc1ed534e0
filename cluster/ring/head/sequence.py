"""The head's record of one job."""

import itertools
from dataclasses import dataclass, replace
from enum import Enum, auto

from cluster.protocol.frame import FrameSpan
from cluster.protocol.job import Job, Token
from cluster.ring.head.image_positions import bidirectional_at, page_salt, rope_places
from cluster.ring.pages import page_key
from engines.batch import PAGE_TOKENS, pages_for

# A chat's next turn repeats a prompt or an answer but for its last few tokens, which templates rewrite.
REWRITTEN_TOKENS = 8


def branch_point(length: int) -> int:
    """Returns the page boundary from which a chat's next turn can go on, after so many tokens."""
    return max(0, length - REWRITTEN_TOKENS) // PAGE_TOKENS * PAGE_TOKENS


class SequenceStatus(Enum):
    WAITING = auto()  # for a slot and pages
    RUNNING = auto()
    MUST_RECOMPUTE = auto()  # its KV is of no more use; it waits again once its frames have returned
    FINISHED = auto()
    CANCELLED = auto()
    FAILED = auto()


_S = SequenceStatus
# Each transition's name, the statuses that it may start from, and the one that it leads to.
_TRANSITIONS = {
    "admit": ({_S.WAITING}, _S.RUNNING),
    "preempt": ({_S.RUNNING, _S.MUST_RECOMPUTE}, _S.WAITING),
    "invalidate": ({_S.RUNNING}, _S.MUST_RECOMPUTE),
    "finish": ({_S.RUNNING}, _S.FINISHED),
    "fail": ({_S.RUNNING}, _S.FAILED),
    "cancel": ({_S.WAITING, _S.RUNNING, _S.MUST_RECOMPUTE}, _S.CANCELLED),
}
_arrivals = itertools.count()
_ENDED = (_S.FINISHED, _S.CANCELLED, _S.FAILED)


@dataclass(frozen=True)
class DraftToken:
    token: int
    source: str
    estimate: float  # its source's own idea of its chance, if those before it are accepted


class Sequence:
    """Positions below `returned` have their KV on every stage, and those up to `sent` are on their way.

    `drafts` continue `tokens`, and are sent like them. When one is rejected, `sent` falls back to it and a
    new epoch begins. Frames of an earlier epoch only write KV that later frames write again.

    A sequence that has ended keeps its slot and pages until its frames have returned, so that what they
    computed still enters the prefix cache.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self.arrival = next(_arrivals)
        self.request: object = job.request or object()  # the same in all of a request's sequences
        self.status = SequenceStatus.WAITING
        self.prompt_length = len(job.tokens) - job.answered
        self.max_length = len(job.tokens) + job.max_tokens
        self.tokens = list(job.tokens)
        self.next_position = job.score_from or len(job.tokens)  # of the next `Token` for the entry node
        self.cached_tokens: int | None = None  # from the prefix cache, when it was first admitted
        # Where later prompts are likely to part from it, its own end aside. A template may drop its thoughts.
        self.branch_points = {branch_point(self.prompt_length)}

        self.slot: int | None = None
        self.pages: list[int] = []
        self.sent = 0
        self.returned = 0
        self.kv_intact = True  # False once its later frames build on KV that must not be cached
        self.isolated_until = 0  # positions below this were in a frame that failed, and now travel alone

        self.drafts: list[DraftToken] = []
        self.planned_rows = 0  # for its next decode, if draft tokens are worth sending
        self.epoch = 0

        self._stages_know_pages = False
        self._root_key = repr(job.mix).encode()  # an adapter changes the KV
        self._page_keys: list[bytes] = []

    @property
    def ended(self) -> bool:
        return self.status in _ENDED

    @property
    def in_flight(self) -> bool:
        return self.sent > self.returned

    @property
    def decoding(self) -> bool:
        """Whether only its newest token lacks KV. After a preemption it is in prefill again."""
        return len(self.tokens) > len(self.job.tokens) and len(self.tokens) - self.returned == 1

    @property
    def written(self) -> int:
        """How many of its accepted tokens have their KV on every stage."""
        return min(self.returned, len(self.tokens))

    @property
    def reusable_pages(self) -> int:
        """How many of its pages may come from the prefix cache. Rows that give logits must be computed."""
        return (self.next_position - 1) // PAGE_TOKENS

    @property
    def unsent(self) -> int:
        return max(0, len(self.tokens) - self.sent)

    @property
    def capacity(self) -> int:
        """The positions that its pages hold."""
        return len(self.pages) * PAGE_TOKENS

    @property
    def missing_pages(self) -> int:
        return max(0, pages_for(len(self.tokens)) - len(self.pages))

    @property
    def length_with_drafts(self) -> int:
        return len(self.tokens) + len(self.drafts)

    def tokens_with_drafts(self, start: int = 0, end: int | None = None) -> list[int]:
        """Its tokens and then its draft tokens, between two positions."""
        tokens = self.tokens[start:end]
        if self.drafts:
            known = len(self.tokens)
            last = None if end is None else max(0, end - known)
            tokens += [draft.token for draft in self.drafts[max(0, start - known) : last]]
        return tokens

    def page_key(self, index: int) -> bytes:
        keys = self._page_keys
        for page in range(len(keys), index + 1):
            tokens = self.tokens[page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS]
            salt = page_salt(self.job.images, page * PAGE_TOKENS, (page + 1) * PAGE_TOKENS)
            keys.append(page_key((keys[-1] if page else self._root_key) + salt, tokens))
        return keys[index]

    def known_page_keys(self) -> list[bytes]:
        """Returns the keys that have been worked out so far. Any thread may call this."""
        return self._page_keys.copy()

    def reusable_keys(self, recompute_after: int) -> list[bytes]:
        """Returns the keys of its `reusable_pages`."""
        # Under LongRoPE, a sequence beyond this length has other KV at every position.
        if 0 < recompute_after < len(self.tokens) and not self._root_key.endswith(b"long"):
            self._root_key += b"long"
            self._page_keys = []
        return [self.page_key(index) for index in range(self.reusable_pages)]

    def next_span(self, rows: int, whole_page_table: bool) -> FrameSpan:
        """Marks its next rows as sent. Only the first span in a slot lists the pages before its own."""
        assert self.slot is not None
        start = self.sent
        self.sent += rows
        self.planned_rows = 0
        first_page = start // PAGE_TOKENS if self._stages_know_pages and not whole_page_table else 0
        self._stages_know_pages = True
        images = self.job.images
        return FrameSpan(
            slot=self.slot,
            position=start,
            rows=rows,
            first_page=first_page,
            pages=tuple(self.pages[first_page : pages_for(self.sent)]),
            # A row predicts the position after it.
            logit_rows=max(0, min(rows, self.sent - self.next_position + 1)),
            prompt=self.prompt_length,
            length=max(self.sent, len(self.tokens)),
            mix=self.job.mix,
            places=rope_places(images, start, self.sent) if images else (),
            bidirectional=bidirectional_at(images, start) if images else 0,
        )

    def accept(self, token: Token) -> Token:
        """Takes the token at `next_position`, which is a new one or the score of one in the prompt."""
        self.next_position += 1
        finish = "length" if self.next_position >= self.max_length else ""
        if token.position == len(self.tokens):
            self.tokens.append(token.id)
            finish = "stop" if token.id in self.job.stop_tokens else token.finish or finish
            if self.drafts and self.drafts[0].token == token.id and not finish:
                del self.drafts[0]
            else:
                self._reject_drafts(token.position)
        if finish:
            self._move("finish")
        if finish == token.finish and not self.cached_tokens:
            return token
        return replace(token, finish=finish, cached=self.cached_tokens or 0)

    def admit(self, slot: int, pages: list[int], cached_tokens: int) -> None:
        self._move("admit")
        self.slot = slot
        self.pages = pages
        self.sent = self.returned = cached_tokens
        self.kv_intact = True
        self._stages_know_pages = False
        if self.cached_tokens is None:
            self.cached_tokens = cached_tokens

    def preempt(self) -> None:
        """It has given up its slot and pages, and will be computed again."""
        self._move("preempt")

    def invalidate(self) -> None:
        """Its KV can't be built on. One that has already ended only keeps that KV out of the prefix cache."""
        self.kv_intact = False
        if not self.ended:
            self._move("invalidate")

    def fail(self) -> None:
        self._move("fail")

    def cancel(self) -> None:
        self._move("cancel")

    def vacate(self) -> None:
        """Forgets its slot and pages."""
        self.slot = None
        self.pages = []
        self.sent = self.returned = 0
        self.drafts = []
        self.planned_rows = 0

    def _reject_drafts(self, position: int) -> None:
        self.drafts.clear()
        if self.sent > position:
            self.sent = self.returned = position
            self.epoch += 1

    def _move(self, transition: str) -> None:
        sources, target = _TRANSITIONS[transition]
        assert self.status in sources, f"can't {transition} a sequence that is {self.status.name}"
        self.status = target
