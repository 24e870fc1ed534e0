"""Chooses how many draft tokens to send, from their chances and from what rows cost.

`laps[rows]` is the time that a frame of so many rows takes round the ring. `spacings[rows]` is the time until
the next frame can follow it.
"""

import heapq
import math
from collections.abc import Sequence

MAX_ROWS = 16  # for one sequence in one frame
GROUP_MARGIN = 1.1  # uneven frames leave stages idle, so a small gain on paper is none


def rows_for_one(
    chances: Sequence[float],
    draft_seconds: Sequence[float],
    laps: Sequence[float],
    spacings: Sequence[float],
    token_seconds: float,
) -> int:
    """The rows of a lone sequence's next span, given that its first row is right.

    `chances` are those of the draft tokens after that row, and `draft_seconds` what each has yet to take to
    make. `token_seconds` is what a token usually takes. A span that is accepted whole has the next right
    behind it, and so costs a spacing. One that is not costs a lap.
    """
    total = len(chances) + 1
    # The most that spans from each row on can save, found from the last row back.
    savings = [0.0] * (total + 1)
    best_rows = 1
    for start in reversed(range(total)):
        reached = 1.0  # the chance that every token of the span so far is accepted
        value = -draft_seconds[start - 1] if start else 0.0
        best = -math.inf
        for end in range(start + 1, min(start + MAX_ROWS, total) + 1):
            rows = end - start
            value += reached * token_seconds
            reached *= chances[end - 1] if end < total else 0
            saving = value - laps[rows] + reached * (laps[rows] - spacings[rows] + savings[end])
            if saving > best:
                best = saving
                best_rows = rows
            if end < total:
                value -= draft_seconds[end - 1]
        savings[start] = max(0, best)
    return best_rows


def rows_for_group(chances: Sequence[Sequence[float]], laps: Sequence[float]) -> list[int]:
    """The rows for each sequence of one frame that give the most tokens a second. The likeliest go in first."""
    rows = [1] * len(chances)
    tokens = float(len(chances))
    best_rows = rows.copy()
    best_rate = GROUP_MARGIN * tokens / laps[len(chances)]
    candidates = [(-own[0], index) for index, own in enumerate(chances) if own]  # negated, for a min-heap
    heapq.heapify(candidates)
    for total in range(len(chances) + 1, len(laps)):
        if not candidates:
            break
        negated_chance, index = heapq.heappop(candidates)
        rows[index] += 1
        tokens -= negated_chance
        if rows[index] <= len(chances[index]):
            heapq.heappush(candidates, (negated_chance * chances[index][rows[index] - 1], index))
        if tokens / laps[total] > best_rate:
            best_rate = tokens / laps[total]
            best_rows = rows.copy()
    return best_rows
