"""How many guesses to send, from their chances and what rows cost. Lists of costs are indexed by rows."""

import heapq
from collections.abc import Sequence

MAX_RUN = 16
CROWD_MARGIN = 1.1  # uneven frames leave stages idle, so a small gain on paper is none


def lone_run(
    chances: Sequence[float],
    prices: Sequence[float],
    laps: Sequence[float],
    spacings: Sequence[float],
    worth: float,
) -> int:
    """The rows of a lone stream's next run, given that its first row holds.

    `chances` are those of the guesses after that row, `prices` the seconds that each has yet to take
    to make, and `worth` the seconds that a token usually takes. A run that holds to its end has the
    next right behind it, and so costs a spacing; one that fails costs a lap. Working back from the
    last guess, `gains[row]` is the most that a run which begins at that row saves.
    """
    gains = [0.0] * (len(chances) + 2)
    best = 1
    for start in reversed(range(len(chances) + 1)):
        reached = 1.0
        value = -prices[start - 1] if start else 0.0
        most = -float("inf")
        for end in range(start + 1, min(start + MAX_RUN, len(chances) + 1) + 1):
            rows = end - start
            last = end > len(chances)
            value += reached * worth
            reached *= 0 if last else chances[end - 1]
            gain = value - laps[rows] + reached * (laps[rows] - spacings[rows] + gains[end])
            if gain > most:
                most = gain
                best = rows
            value -= 0 if last else prices[end - 1]
        gains[start] = max(0, most)
    return best


def crowd_runs(chances: Sequence[Sequence[float]], laps: Sequence[float]) -> list[int]:
    """The rows for each stream of one frame that give the most tokens a second. The likeliest go in first."""
    runs = best = [1] * len(chances)
    tokens = float(len(chances))
    most = CROWD_MARGIN * tokens / laps[len(chances)]
    queue = [(-own[0], index) for index, own in enumerate(chances) if own]
    heapq.heapify(queue)
    for rows in range(len(chances) + 1, len(laps)):
        if not queue:
            break
        reached, index = heapq.heappop(queue)
        runs = [run + (at == index) for at, run in enumerate(runs)]
        tokens -= reached
        if runs[index] <= len(chances[index]):
            heapq.heappush(queue, (reached * chances[index][runs[index] - 1], index))
        if tokens / laps[rows] > most:
            most = tokens / laps[rows]
            best = runs
    return best
