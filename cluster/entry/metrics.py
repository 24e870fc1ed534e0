"""What this node, as an entry node, has seen of its answers."""

import time

from prometheus_client import CollectorRegistry, Counter, Histogram

from cluster.protocol.caller import current_caller
from cluster.protocol.job import Token

FIRST_TOKEN_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150)
TOKEN_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.2, 0.5, 1, 5)


class RequestMetrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()  # its own, since a program may run several nodes

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(name, text, ["model"], "ringlet", registry=self.registry, buckets=buckets)

        def counter(name: str, text: str) -> Counter:
            return Counter(name, text, ["model"], "ringlet", registry=self.registry)

        self.first_token = histogram(
            "first_token_seconds", "Until an answer's first token", FIRST_TOKEN_SECONDS
        )
        self.token = histogram("token_seconds", "Between an answer's tokens", TOKEN_SECONDS)
        self.prompt_tokens = counter("prompt_tokens", "Tokens of prompts")
        self.cached_tokens = counter("cached_tokens", "Tokens of prompts that came from the prefix cache")
        self.generated_tokens = counter("generated_tokens", "Tokens of answers")
        self.recoveries = counter("recoveries", "Times that an answer went on in another plan")


class Stopwatch:
    """Counts and times the tokens of one job."""

    def __init__(self, metrics: RequestMetrics, model: str, prompt_tokens: int) -> None:
        self._metrics = metrics
        self._model = model
        self._prompt_tokens = prompt_tokens
        self._token_seconds = metrics.token.labels(model)
        self._generated = metrics.generated_tokens.labels(model)
        self._recoveries = metrics.recoveries.labels(model)
        self._last = time.perf_counter()
        self._begun = False
        self._usage = current_caller().usage

    def add(self, token: Token, resumed: bool) -> None:
        if not self._begun:
            self._metrics.prompt_tokens.labels(self._model).inc(self._prompt_tokens)
            self._metrics.cached_tokens.labels(self._model).inc(token.cached)
            self._usage.prompt_tokens += self._prompt_tokens
            self._begun = True
        if resumed:
            self._recoveries.inc()
        if token.position < self._prompt_tokens or token.vector:
            return
        now = time.perf_counter()
        if token.position == self._prompt_tokens:
            self._metrics.first_token.labels(self._model).observe(now - self._last)
        else:
            self._token_seconds.observe(now - self._last)
        self._generated.inc()
        self._usage.completion_tokens += 1
        self._last = now
