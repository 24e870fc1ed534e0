"""Times a server from outside, through its streamed `/v1/completions`."""

import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from cluster.cli.client import Client, Json


@dataclass(frozen=True)
class Timing:
    """Clock readings for one answer."""

    sent: float
    first: float
    last: float
    prompt_tokens: int
    cached_tokens: int
    tokens: int

    @property
    def first_token_seconds(self) -> float:
        return self.first - self.sent

    @property
    def prompt_speed(self) -> float:
        return self.prompt_tokens / self.first_token_seconds

    @property
    def decode_speed(self) -> float:
        return (self.tokens - 1) / (self.last - self.first)


def fresh_prompt(tokens: int) -> list[int]:
    """Draws token ids that any vocabulary has, and that no prefix cache does."""
    return random.choices(range(32, 256), k=tokens)


def time_answer(client: Client, prompt: Sequence[int] | str, tokens: int, **fields: object) -> Timing:
    body: Json = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, **fields}
    usage: Json = {}
    sent = time.perf_counter()
    times = []
    for chunk in client.stream("/v1/completions", body):
        times.append(time.perf_counter())
        usage = chunk.get("usage") or usage
    cached = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
    return Timing(sent, times[0], times[-1], usage["prompt_tokens"], cached, usage["completion_tokens"])


def throughput(client: Client, prompts: Sequence[Sequence[int]], tokens: int, **fields: object) -> float:
    """Measures tokens a second over streams that start together, from the first request to the last token."""
    with ThreadPoolExecutor(len(prompts)) as pool:
        timings = list(pool.map(lambda prompt: time_answer(client, prompt, tokens, **fields), prompts))
    return sum(t.tokens for t in timings) / (max(t.last for t in timings) - min(t.sent for t in timings))
