"""How large a message of copied KV may be, and how long a pause follows it while frames run."""

from dataclasses import dataclass

LEAST_BYTES = 256 << 10
MOST_BYTES = 4 << 20
LONGEST_PAUSE_SECONDS = 60


@dataclass(frozen=True)
class Pace:
    brief_seconds: float  # a message that takes longer would hold up a frame on its link
    pause_factor: float

    def message_bytes(self, bytes_per_second: float) -> int:
        """Returns the most that is brief on such a link, since a large message costs less for each byte."""
        return min(max(int(bytes_per_second * self.brief_seconds), LEAST_BYTES), MOST_BYTES)

    def pause_after(self, seconds: float) -> float:
        """Returns a multiple of the message's own time. Beyond a brief one, it grows with the square."""
        pause = self.pause_factor * seconds * max(1, seconds / self.brief_seconds)
        return min(pause, LONGEST_PAUSE_SECONDS)


BESIDE_ANSWERS = Pace(brief_seconds=0.05, pause_factor=4)
# A prompt's frames are long and several are on their way at once, so a busy link delays them little. Copies that
# keep up with a prompt are on the heir when its answer begins, and take nothing from that.
BESIDE_PROMPTS = Pace(brief_seconds=0.2, pause_factor=1)
