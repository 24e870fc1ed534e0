"""Sorts a batch's queries into buckets, each of which gathers its KV once.

Sequences with as many queries share a bucket, as far as the working space allows. A place is where a position lies
in a cache: its page times PAGE_TOKENS, and its number in the page.
"""

import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from engines.backends.sizes import GATHER_TOKENS, SCORE_PAIRS
from engines.batch import PAGE_TOKENS, Batch, Span

Integers = NDArray[np.int32]

# A gather's length is a multiple of this, so that the next steps of a decode can reuse its buffer.
GATHER_STEP = 64
REPLAYED_STEP = 256  # likewise in a frame that is replayed, so that one graph serves as many tokens


@dataclass(frozen=True, eq=False)
class _Queries:
    """Consecutive rows of the batch that read one sequence."""

    first_row: int
    places: Integers  # of the positions that any of them sees
    positions: Integers  # each one's own, as an index into `places`

    @property
    def rows(self) -> Integers:
        return np.arange(self.first_row, self.first_row + len(self.positions), dtype=np.int32)


@dataclass(frozen=True, eq=False)
class Bucket:
    rows: Integers  # [sequences, queries]
    positions: Integers  # [sequences, queries], as indexes into `places`
    places: Integers  # [sequences, length]. Padding repeats a last place, so it reads nothing stale.
    run: range | None  # the places, if they are one sequence's and consecutive


def places_of(span: Span, first: int) -> Integers:
    """Returns the places of a sequence's positions, from `first` to the span's end."""
    positions = np.arange(first, span.end, dtype=np.int32)
    places: Integers = span.pages[positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
    return places


def buckets_of(batch: Batch, window: int, step: int) -> list[Bucket]:
    groups: list[list[_Queries]] = []
    for queries in sorted(_queries(batch, window), key=lambda each: (len(each.positions), len(each.places))):
        if groups and _joins(groups[-1], queries):
            groups[-1].append(queries)
        else:
            groups.append([queries])
    in_row_order = [sorted(group, key=lambda each: each.first_row) for group in groups]
    return [_bucket(group, step) for group in sorted(in_row_order, key=lambda group: group[0].first_row)]


def _queries(batch: Batch, window: int) -> list[_Queries]:
    """The rows of an image come as one span, over and over. They share one gather."""
    found = []
    row = 0
    for span, repeats in itertools.groupby(batch.spans):
        first = max(0, span.position + 1 - window) if window else 0
        own = np.arange(span.position - first, span.end - first, dtype=np.int32)
        positions = np.tile(own, len(list(repeats)))
        found.append(_Queries(row, places_of(span, first), positions))
        row += len(positions)
    return found


def _joins(group: list[_Queries], longer: _Queries) -> bool:
    count = len(longer.positions)
    gathered = (len(group) + 1) * len(longer.places)
    return count == len(group[0].positions) and gathered <= GATHER_TOKENS and gathered * count <= SCORE_PAIRS


def _bucket(group: list[_Queries], step: int) -> Bucket:
    positions = np.stack([each.positions for each in group])
    rows = np.stack([each.rows for each in group])
    longest = max(len(each.places) for each in group)
    indexes = np.arange(longest + -longest % step)
    places = np.stack([each.places.take(indexes, mode="clip") for each in group])
    run = None
    if len(group) == 1 and (np.diff(group[0].places) == 1).all():
        run = range(int(places[0, 0]), int(places[0, -1]) + 1)
    return Bucket(rows, positions, places, run)
