"""Keeps each sequence supplied with draft tokens, from the cheapest source that is good enough."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from cluster.protocol.job import Token
from cluster.ring.average import Average
from cluster.ring.head.sequence import DraftToken, Sequence
from cluster.ring.head.speculation.acceptance import AcceptanceRate, AcceptanceRates
from cluster.ring.head.speculation.draft_model import DraftModel
from cluster.ring.head.speculation.ngram import NgramIndex

HOPELESS = 0.05  # nothing is proposed behind draft tokens whose joint chance is below this
PROBE_TOKENS = 64  # a draft model that isn't paying is tried again this often


@dataclass
class _Sources:
    """What the proposer knows of one sequence."""

    ngrams: NgramIndex
    model_rate: AcceptanceRate  # how well the draft model does on this text
    last_probe: int  # the sequence's length when the draft model last proposed
    unsure_ngram: DraftToken | None = None  # what the n-grams would propose in the draft model's place


class Proposer:
    def __init__(self) -> None:
        self.draft_model: DraftModel | None = None  # it loads after the deployment is ready
        self.draft_seconds = Average()  # for one token of the draft model
        self._rates = AcceptanceRates()
        self._sources: dict[Sequence, _Sources] = {}

    def forget(self, sequence: Sequence) -> None:
        self._sources.pop(sequence, None)

    def chances(self, sequence: Sequence, start: int = 0) -> list[float]:
        """The chance of each draft token from that one on. A stop token has none, since its row predicts nothing."""
        stop_tokens = sequence.job.stop_tokens
        return [0 if d.token in stop_tokens else self._rates.chance(d) for d in sequence.drafts[start:]]

    def model_chance(self, sequence: Sequence) -> float:
        return self._sources_of(sequence).model_rate.value

    def probe_due(self, sequence: Sequence) -> bool:
        return len(sequence.tokens) - self._sources_of(sequence).last_probe >= PROBE_TOKENS

    def propose_ngrams(self, sequence: Sequence, start: int, count: int, least_chance: float = 0) -> bool:
        """Adds draft tokens until there are `count` from `start` on. Returns whether a better source could go on."""
        sources = self._sources_of(sequence)
        joint_chance = math.prod(self.chances(sequence, start))
        while joint_chance > HOPELESS and len(sequence.drafts) < start + count:
            if sequence.length_with_drafts >= sequence.max_length - 1:
                break
            draft = sources.unsure_ngram = sources.ngrams.propose()
            if draft is None or self._rates.chance(draft) < least_chance:
                return True
            sequence.drafts.append(draft)
            joint_chance *= self.chances(sequence, -1)[0]
        return False

    def run_draft_model(self, sequence: Sequence, clock: Callable[[], float]) -> None:
        """Runs one step, which adds a draft token unless the model is still catching up."""
        assert self.draft_model
        is_decode = self.draft_model.behind(sequence) <= 2
        began = clock()
        draft = self.draft_model.step(sequence)
        if is_decode:
            self.draft_seconds.add(clock() - began)
        if draft:
            sources = self._sources_of(sequence)
            sources.last_probe = len(sequence.tokens)
            if sources.unsure_ngram and sources.unsure_ngram.token == draft.token:
                draft = replace(draft, source=f"ngram and {draft.source}")
            sequence.drafts.append(draft)

    def learn(self, sequence: Sequence, tokens: list[Token]) -> int:
        """Compares sampled tokens with the drafts, before the sequence takes them. Returns how many agree.

        Draft tokens that were never sent count too, so that a source which has gone out of use can come back.
        """
        agreed = 0
        for draft, token in zip(sequence.drafts, tokens, strict=False):
            accepted = draft.token == token.id
            self._rates.add(draft, accepted)
            if draft.source.endswith("model"):
                self._sources_of(sequence).model_rate.add(accepted)
            if accepted:
                agreed += 1
        return agreed

    def _sources_of(self, sequence: Sequence) -> _Sources:
        if sequence not in self._sources:
            model_rate = AcceptanceRate(prior=0.7, memory=48)
            self._sources[sequence] = _Sources(NgramIndex(sequence), model_rate, len(sequence.tokens))
        return self._sources[sequence]
