"""What an entry node asks of the head, and what comes back."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 is no limit
    seed: int = 0


@dataclass(frozen=True)
class Job:
    tokens: tuple[int, ...]
    max_tokens: int  # new ones
    stop_tokens: tuple[int, ...]
    sampling: Sampling
    answered: int = 0  # how many of `tokens` an earlier attempt generated


@dataclass(frozen=True)
class Token:
    id: int
    position: int
    finish: str = ""  # "stop" or "length" on the last
    cached: int = 0  # prompt tokens that came from the prefix cache
