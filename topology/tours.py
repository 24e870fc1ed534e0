"""Orders a ring by the cost of its links. A tour lists rows of a symmetric table of hops."""

from collections.abc import Sequence

Hops = Sequence[Sequence[float]]

NOTHING = 1e-9  # in seconds: less than this is rounding


def length(hops: Hops, tour: Sequence[int]) -> float:
    return sum(hops[tour[place - 1]][device] for place, device in enumerate(tour))


def detour(hops: Hops, tour: Sequence[int], device: int) -> tuple[float, int]:
    """The least that one more device adds, and its place for that. The end wins a tie."""
    row = hops[device]
    best = float("inf")
    place = 0
    for index, (before, after) in enumerate(zip(tour, [*tour[1:], tour[0]], strict=True), 1):
        extra = row[before] + row[after] - hops[before][after]
        if extra < best + NOTHING:
            best = extra
            place = index
    return best, place


def inserted(hops: Hops, tour: Sequence[int], device: int) -> list[int]:
    place = detour(hops, tour, device)[1]
    return [*tour[:place], device, *tour[place:]]


def untangled(hops: Hops, tour: Sequence[int]) -> list[int]:
    """Reverses stretches of the tour until none shortens it (2-opt). The first device stays first."""
    tour = list(tour)
    improved = True
    while improved:
        improved = False
        for start in range(1, len(tour) - 1):
            before = hops[tour[start - 1]]
            for end in range(start + 1, len(tour)):
                first = tour[start]
                last = tour[end]
                after = hops[tour[(end + 1) % len(tour)]]
                if before[last] + after[first] < before[first] + after[last] - NOTHING:
                    tour[start : end + 1] = reversed(tour[start : end + 1])
                    improved = True
    return tour
