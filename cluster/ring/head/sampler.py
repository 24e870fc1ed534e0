"""Turns rows of logits into one job's tokens: penalties, biases, grammar and logprobs."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from cluster.protocol.errors import InvalidRequest, RequestError
from cluster.protocol.job import Alternative, Job, Token
from cluster.ring.head.draw import kth_largest, log_sum_exp, sample

Logits = NDArray[np.float32]
NOT_A_NUMBER = "the model's output is not a number"

# For each byte of a grammar's mask, a ceiling on each of its eight logits. To `fmin`, NaN is no ceiling.
_MASK_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_CEILINGS = np.where(_MASK_BITS, np.nan, -np.inf).astype(np.float32)


class _TokenCounts:
    """Distinct tokens and their counts, kept as arrays so that a penalty needs no pass over the history."""

    def __init__(self, tokens: Iterable[int]) -> None:
        counts = Counter(tokens)
        self.tokens = np.array(list(counts), np.intp)
        self.counts = np.array(list(counts.values()), np.float32)
        self._places = {token: place for place, token in enumerate(counts)}

    def add(self, token: int) -> None:
        if token not in self._places:
            self._places[token] = len(self._places)
            self.tokens = np.append(self.tokens, token)
            self.counts = np.append(self.counts, np.float32(0))
        self.counts[self._places[token]] += 1


class Sampler:
    """It sees only rows whose draft tokens were all accepted, and sees them in order, so it never goes back."""

    def __init__(self, job: Job, vocabulary: LLTokenizer | None = None) -> None:
        """With a grammar it needs the vocabulary, and may take a second."""
        self._job = job
        settings = job.sampling
        answer = job.tokens[len(job.tokens) - job.answered :]
        penalises_answer = settings.presence_penalty or settings.frequency_penalty
        self._in_answer = _TokenCounts(answer) if penalises_answer else None
        self._in_context = _TokenCounts(job.tokens) if settings.repetition_penalty not in (0, 1) else None
        self._biased_tokens = settings.biases.tokens
        self._biases = settings.biases.amounts
        self._first_stop = len(job.tokens) - job.answered + job.min_tokens  # a position
        self._matcher = LLMatcher(vocabulary, job.grammar, log_level=0) if vocabulary else None
        if self._matcher:
            if answer:
                self._matcher.consume_tokens(list(answer))
            _check(self._matcher)

    def token(self, logits: Logits, position: int) -> Token:
        """Samples the token at `position` from the logits of the row before it. In the prompt, it only scores."""
        job = self._job
        if position < len(job.tokens):
            return self._with_logprobs(logits, job.tokens[position], position, finish="")
        # Only a stop token is left.
        grammar_complete = self._matcher is not None and self._matcher.is_stopped()
        processed = self._processed(logits)
        if position < self._first_stop:
            processed = _without(processed, job.stop_tokens)
        token = sample(processed, job.sampling, position)
        if token is None:
            raise RequestError(NOT_A_NUMBER)

        if self._in_answer:
            self._in_answer.add(token)
        if self._in_context:
            self._in_context.add(token)
        if self._matcher and not grammar_complete:
            self._matcher.consume_token(token)
            _check(self._matcher)
        finish = "stop" if grammar_complete or token in job.stop_tokens else ""
        if job.logprobs:
            return self._with_logprobs(logits, token, position, finish)
        return Token(token, position, finish)

    def _processed(self, logits: Logits) -> Logits:
        """Applies the biases, the penalties and the grammar's mask, in that order."""
        settings = self._job.sampling
        if not (settings.biases or self._in_context or self._in_answer or self._matcher):
            return logits
        logits = logits.copy()
        logits[self._biased_tokens] += self._biases
        if self._in_context:
            # Clipped, so that f32 holds the result.
            penalty = np.float32(np.clip(settings.repetition_penalty, 1e-20, 1e20))
            seen = logits[self._in_context.tokens]
            logits[self._in_context.tokens] = np.where(seen < 0, seen * penalty, seen / penalty)
        if self._in_answer:
            penalties = settings.presence_penalty + settings.frequency_penalty * self._in_answer.counts
            logits[self._in_answer.tokens] -= penalties
        if self._matcher:
            mask = self._matcher.compute_bitmask()
            _check(self._matcher)
            _apply_mask(logits, mask)
        return logits

    def _with_logprobs(self, logits: Logits, token: int, position: int, finish: str) -> Token:
        total = log_sum_exp(logits)
        if not np.isfinite(total):
            raise RequestError(NOT_A_NUMBER)
        best = _likeliest(logits, min(self._job.alternatives, len(logits)))
        alternatives = tuple(Alternative(other, float(logits[other]) - total) for other in best)
        return Token(token, position, finish, logprob=float(logits[token]) - total, alternatives=alternatives)


def _without(logits: Logits, tokens: tuple[int, ...]) -> Logits:
    """Bans the tokens, unless a grammar allows no others."""
    rest = logits.copy()
    rest[[token for token in tokens if token < len(rest)]] = -np.inf
    return logits if rest.max() == -np.inf else rest


def _apply_mask(logits: Logits, mask: bytes) -> None:
    """Sets a logit to -inf unless the mask has its bit. Indexing by the bits would cost a branch for each."""
    ceilings = _CEILINGS.take(np.frombuffer(mask, np.uint8), axis=0).ravel()[: len(logits)]
    covered = logits[: len(ceilings)]
    np.fmin(covered, ceilings, out=covered)
    logits[len(ceilings) :] = -np.inf


def _likeliest(logits: Logits, count: int) -> list[int]:
    """The likeliest tokens in order. Among equals the lowest id comes first, as in greedy decoding."""
    if not count:
        return []
    tokens = np.flatnonzero(logits >= kth_largest(logits, count))
    order = np.argsort(-logits[tokens], kind="stable")
    return [int(token) for token in tokens[order[:count]]]


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise InvalidRequest(f"the grammar can't be followed: {matcher.get_error().splitlines()[0]}")
