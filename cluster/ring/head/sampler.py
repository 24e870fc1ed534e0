"""Turns rows of logits into one job's tokens: penalties, biases, grammar and logprobs."""

from collections import Counter

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from cluster.protocol.errors import InvalidRequest, RequestError
from cluster.protocol.job import Alternative, Job, Token
from cluster.ring.head.sampling import log_total, sample

Logits = NDArray[np.float32]

NOT_A_NUMBER = "the model's output is not a number"


class Sampler:
    """It sees only rows whose guesses have all held, and sees them in order, so it never goes back."""

    def __init__(self, job: Job, vocabulary: LLTokenizer | None = None) -> None:
        """With a grammar it needs the vocabulary, and may take a second."""
        self._job = job
        settings = job.sampling
        answer = job.tokens[len(job.tokens) - job.answered :]
        self._counts = Counter(answer)
        self._seen = set(job.tokens) if settings.repetition_penalty not in (0, 1) else None
        self._biased = [bias.token for bias in settings.biases]
        self._biases = np.array([bias.amount for bias in settings.biases], np.float32)
        self._matcher = LLMatcher(vocabulary, job.grammar, log_level=0) if vocabulary else None
        if self._matcher:
            if answer:
                self._matcher.consume_tokens(list(answer))
            _check(self._matcher)

    def token(self, logits: Logits, position: int) -> Token:
        """What the row before `position` says of it."""
        job = self._job
        if position < len(job.tokens):
            return self._scored(logits, job.tokens[position], position, "")
        complete = self._matcher is not None and self._matcher.is_stopped()  # only a stop token is left
        token = sample(self._adjusted(logits), job.sampling, position)
        if token is None:
            raise RequestError(NOT_A_NUMBER)
        self._counts[token] += 1
        if self._seen is not None:
            self._seen.add(token)
        if self._matcher and not complete:
            self._matcher.consume_token(token)
            _check(self._matcher)
        finish = "stop" if complete or token in job.stop_tokens else ""
        return (
            self._scored(logits, token, position, finish) if job.logprobs else Token(token, position, finish)
        )

    def _adjusted(self, logits: Logits) -> Logits:
        settings = self._job.sampling
        penalised = settings.presence_penalty or settings.frequency_penalty
        if not (penalised or self._seen or self._biased or self._matcher):
            return logits
        logits = logits.copy()
        logits[self._biased] += self._biases
        if self._seen:
            seen = np.fromiter(self._seen, np.intp)
            # Clipped, so that f32 holds the result.
            penalty = np.float32(np.clip(settings.repetition_penalty, 1e-20, 1e20))
            logits[seen] = np.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
        if penalised:
            counts = np.fromiter(self._counts.values(), np.float32)
            logits[list(self._counts)] -= settings.presence_penalty + settings.frequency_penalty * counts
        if self._matcher:
            mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            _check(self._matcher)
            logits[np.unpackbits(mask, count=len(logits), bitorder="little") == 0] = -np.inf
        return logits

    def _scored(self, logits: Logits, token: int, position: int, finish: str) -> Token:
        total = log_total(logits)
        count = min(self._job.alternatives, len(logits))
        if not np.isfinite(total):
            raise RequestError(NOT_A_NUMBER)
        best = np.argpartition(logits, -count)[-count:].tolist() if count else []
        best.sort(key=lambda other: (-logits[other], other))
        others = tuple(Alternative(other, float(logits[other]) - total) for other in best)
        return Token(token, position, finish, logprob=float(logits[token]) - total, alternatives=others)


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise InvalidRequest(f"the grammar can't be followed: {matcher.get_error().splitlines()[0]}")
