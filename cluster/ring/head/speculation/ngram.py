"""N-gram drafts (prompt lookup): the text may go on as it did at the earlier place that is most like its end."""

from collections import defaultdict

import numpy as np

from cluster.ring.head.sequence import DraftToken, Sequence

WINDOW = 24  # tokens that are compared. They need not all match, so a changed word doesn't lose the place.
SHARPNESS = 2  # how much more a better match's vote counts
MAX_PLACES = 512  # that are compared, which bounds the work however long the context is

_BACK = np.arange(WINDOW)
_WEIGHTS = 0.85**_BACK


class NgramIndex:
    """A place is the index of a token in `_text`. It is a candidate if it matches either of the last two tokens."""

    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence
        # The padding in front matches nothing.
        self._text = np.full(WINDOW + sequence.max_length, -1, np.int32)
        self._indexed = 0  # of the sequence's tokens
        self._by_token = defaultdict[int, list[int]](list)
        self._by_previous = defaultdict[int, list[int]](list)
        self._by_pair = defaultdict[tuple[int, int], list[int]](list)

    def propose(self) -> DraftToken | None:
        """The token after the sequence's last draft token."""
        end = self._catch_up()
        text = self._text
        previous, last = text[end - 2 : end].tolist()
        candidates = self._candidates(previous, last)
        if candidates and candidates[-1] == end - 1:  # nothing follows the end itself
            candidates.pop()
        if not candidates:
            return None

        places = np.array(candidates)
        scores = (text[places[:, None] - _BACK] == text[end - 1 - _BACK]) @ _WEIGHTS
        best = len(places) - 1 - int(scores[::-1].argmax())  # the latest of equals
        votes = np.exp(SHARPNESS * scores)
        following = text[places + 1]
        token = int(following[best])
        share = float(votes @ (following == token)) / float(votes.sum())
        strength = float(scores[best]) ** 2.5
        source = "ngram" if text[candidates[best]] == last else "ngram past a change"
        return DraftToken(token, source, estimate=share * strength / (strength + 6))

    def _catch_up(self) -> int:
        """Copies the new tokens and the draft tokens, and indexes the former. Returns the end of the text."""
        sequence = self._sequence
        start = WINDOW + self._indexed
        new = sequence.tokens_with_drafts(self._indexed)
        self._text[start : start + len(new)] = new
        previous = int(self._text[start - 1])
        for place, token in enumerate(sequence.tokens[self._indexed :], start):
            self._by_token[token].append(place)
            self._by_previous[previous].append(place)
            self._by_pair[previous, token].append(place)
            previous = token
        self._indexed = len(sequence.tokens)
        return start + len(new)

    def _candidates(self, previous: int, last: int) -> list[int]:
        """The latest places, in order. Where there are too many, those that match both tokens will do."""
        matching_last = self._by_token.get(last, [])
        matching_previous = self._by_previous.get(previous, [])
        matching_both = self._by_pair.get((previous, last), [])
        too_many = len(matching_last) + len(matching_previous) - len(matching_both) > MAX_PLACES
        if too_many and len(matching_both) > 1:
            return matching_both[-MAX_PLACES:]
        return sorted({*matching_last[-MAX_PLACES:], *matching_previous[-MAX_PLACES:]})[-MAX_PLACES:]
