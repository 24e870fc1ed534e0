"""How large a message of copied KV may be, and how long a pause follows it while frames run."""

# A message that takes longer than this would hold up a frame on its link.
BRIEF_SECONDS = 0.05
LEAST_BYTES = 256 << 10
MOST_BYTES = 4 << 20
PAUSE_FACTOR = 4
LONGEST_PAUSE_SECONDS = 60


def next_limit(limit: int, size: int, seconds: float) -> int:
    """Returns the limit on a link's messages, after one of that size took so long. Large ones cost less a byte."""
    if seconds > BRIEF_SECONDS:
        return max(limit // 2, LEAST_BYTES)
    fitting = int(size * BRIEF_SECONDS / max(seconds, BRIEF_SECONDS / 2))
    return min(max(limit, fitting), MOST_BYTES)


def pause_after(seconds: float) -> float:
    """Returns a multiple of the message's own time. Beyond a brief one, it grows with the square."""
    return min(PAUSE_FACTOR * seconds * max(1, seconds / BRIEF_SECONDS), LONGEST_PAUSE_SECONDS)
