"""N-gram drafts (prompt lookup): the text may go on as it did at the earlier place that is most like its end."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from cluster.ring.head.sequence import DraftToken, Sequence

WINDOW = 24  # tokens that are compared. They need not all match, so a changed word doesn't lose the place.
SHARPNESS = 2  # how much more a better match's vote counts
MAX_PLACES = 512  # that are compared, which bounds the work however long the context is
BULK_TOKENS = 512  # a longer text is indexed by sorting, which takes far less time and memory than lists do

_PAIR = 1 << 32  # a pair's key is its first token times this, plus its second
_BACK = np.arange(WINDOW)
_WEIGHTS = 0.85**_BACK


class _Places:
    """The places of each key, in order."""

    def __init__(self) -> None:
        self.later = defaultdict[int, list[int]](list)  # those after the ones that were sorted
        self._keys: NDArray[np.int64] | None = None
        self._places = np.zeros(0, np.int32)

    def begin_with(self, keys: NDArray[np.int64]) -> None:
        """Takes the keys of the text's first places."""
        order = np.argsort(keys, kind="stable")
        self._keys = keys[order]
        self._places = (WINDOW + order).astype(np.int32)

    def find(self, key: int) -> tuple[int, list[int]]:
        """Returns the number of the key's places, and the latest MAX_PLACES of them."""
        later = self.later.get(key, [])
        if self._keys is None:
            return len(later), later[-MAX_PLACES:]
        start, end = self._keys.searchsorted((key, key + 1)).tolist()
        earlier = self._places[max(start, end - MAX_PLACES) : end].tolist()
        return end - start + len(later), (earlier + later[-MAX_PLACES:])[-MAX_PLACES:]


class NgramIndex:
    """A place is the index of a token in `_text`. It is a candidate if it matches either of the last two tokens."""

    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence
        # The padding in front matches nothing.
        self._text = np.full(WINDOW + sequence.max_length, -1, np.int32)
        self._indexed = 0  # of the sequence's tokens
        self._by_token = _Places()
        self._by_previous = _Places()
        self._by_pair = _Places()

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
        if self._indexed == 0 and len(sequence.tokens) > BULK_TOKENS:
            self._indexed = len(sequence.tokens)
            text = self._text[WINDOW - 1 : WINDOW + self._indexed].astype(np.int64)
            self._by_token.begin_with(text[1:])
            self._by_previous.begin_with(text[:-1])
            self._by_pair.begin_with(text[:-1] * _PAIR + text[1:])
        previous = int(self._text[WINDOW + self._indexed - 1])
        for place, token in enumerate(sequence.tokens[self._indexed :], WINDOW + self._indexed):
            self._by_token.later[token].append(place)
            self._by_previous.later[previous].append(place)
            self._by_pair.later[previous * _PAIR + token].append(place)
            previous = token
        self._indexed = len(sequence.tokens)
        return start + len(new)

    def _candidates(self, previous: int, last: int) -> list[int]:
        """The latest places, in order. Where there are too many, those that match both tokens will do."""
        last_count, matching_last = self._by_token.find(last)
        previous_count, matching_previous = self._by_previous.find(previous)
        both_count, matching_both = self._by_pair.find(previous * _PAIR + last)
        too_many = last_count + previous_count - both_count > MAX_PLACES
        if too_many and both_count > 1:
            return matching_both
        return sorted({*matching_last, *matching_previous})[-MAX_PLACES:]
