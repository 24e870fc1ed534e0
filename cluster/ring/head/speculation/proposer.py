"""Keeps each stream supplied with guesses, from the cheapest source that is good enough."""

from dataclasses import dataclass, replace

from cluster.protocol.job import Token
from cluster.ring.average import Average
from cluster.ring.head.sequence import Guess, Sequence
from cluster.ring.head.speculation.acceptance import Odds, Rate
from cluster.ring.head.speculation.draft import Draft
from cluster.ring.head.speculation.ngram import Lookup

HOPELESS = 0.05  # no guess is made behind others whose joint chance is below this
PROBE_TOKENS = 64  # a draft that isn't paying is tried again this often


@dataclass
class _Stream:
    lookup: Lookup
    drafted: Rate  # how well the draft does on this text
    probed: int  # its length when the draft last guessed
    hint: Guess | None = None  # what lookup would guess in the draft's place


class Guesser:
    def __init__(self) -> None:
        self.draft: Draft | None = None  # it loads after the deployment is ready
        self.draft_seconds = Average()
        self.odds = Odds()
        self._streams: dict[Sequence, _Stream] = {}

    def forget(self, sequence: Sequence) -> None:
        self._streams.pop(sequence, None)

    def chances(self, sequence: Sequence, start: int = 0) -> list[float]:
        """Those of its guesses from that one on. A stop token's row would tell nothing, so it has none."""
        stops = sequence.job.stop_tokens
        return [0 if g.token in stops else self.odds.chance(g) for g in sequence.guesses[start:]]

    def draft_chance(self, sequence: Sequence) -> float:
        return self._stream(sequence).drafted.value

    def probe_due(self, sequence: Sequence) -> bool:
        return len(sequence.tokens) - self._stream(sequence).probed >= PROBE_TOKENS

    def look_up(self, sequence: Sequence, start: int, count: int, least: float = 0) -> bool:
        """Adds guesses whose chance is at least `least`, until there are `count` from `start` on.
        Whether a better source could go on from there."""
        stream = self._stream(sequence)
        reached = 1.0
        for chance in self.chances(sequence, start):
            reached *= chance
        while reached > HOPELESS and len(sequence.guesses) < start + count:
            if len(sequence.tokens) + len(sequence.guesses) >= sequence.limit - 1:
                break
            stream.hint = guess = stream.lookup.guess()
            if guess is None or self.odds.chance(guess) < least:
                return True
            sequence.guesses.append(guess)
            reached *= self.chances(sequence, -1)[0]
        return False

    def add_drafted(self, sequence: Sequence, guess: Guess) -> None:
        stream = self._streams.get(sequence)
        if stream:
            stream.probed = len(sequence.tokens)
            if stream.hint and stream.hint.token == guess.token:
                guess = replace(guess, source=f"lookup and {guess.source}")
            sequence.guesses.append(guess)

    def learn(self, sequence: Sequence, tokens: list[Token]) -> int:
        """From the tokens that came, before the sequence takes them. Guesses that were never sent
        teach too, so a source that has gone out of use can come back. Returns how many held."""
        held = 0
        for guess, token in zip(sequence.guesses, tokens, strict=False):
            self.odds.add(guess, guess.token == token.id)
            if guess.source.endswith("draft"):
                self._stream(sequence).drafted.add(guess.token == token.id)
            held += guess.token == token.id
        return held

    def _stream(self, sequence: Sequence) -> _Stream:
        if sequence not in self._streams:
            self._streams[sequence] = _Stream(Lookup(sequence), Rate(0.7, memory=48), len(sequence.tokens))
        return self._streams[sequence]
