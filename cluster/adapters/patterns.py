"""Matches adapters' routing patterns. Unlike `re`, `regex` can give up on time, and lets other threads run."""

import asyncio
import functools
import logging
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from unicodedata import normalize

import regex

from topology.state import Adapter

log = logging.getLogger(__name__)

SEARCH_SECONDS = 0.25  # for one pattern on one request. `regex` counts the whole process's processor time.
THREADS = 4
_LONG_RUN = regex.compile(r"(\p{M}{30})\p{M}+")


@functools.lru_cache(4096)
def compile_pattern(text: str) -> regex.Pattern[str]:
    """Compiles a pattern, or raises ValueError. `^` and `$` match at every line."""
    try:
        return regex.compile(text, regex.MULTILINE)
    except (regex.error, RecursionError, OverflowError, ValueError) as error:
        raise ValueError(f"is not a regular expression: {error}") from None


def _composed(text: str) -> str:
    """Normalizes a text. That is quadratic in a run of combining marks, so runs are cut at Unicode's safe length."""
    return normalize("NFC", _LONG_RUN.sub(r"\1", text, concurrent=True))


class Patterns:
    """Searches prompts off the event loop. A pattern that runs out of time doesn't match."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(THREADS, "patterns")  # its own, so slow ones hold up nothing else
        self._reported: set[str] = set()

    async def matching(self, adapters: Sequence[Adapter], texts: Sequence[str]) -> set[str]:
        """Returns the names of the adapters with a pattern that is found in any of the texts."""

        def search() -> set[str]:
            composed = [_composed(text) for text in texts]  # as the patterns are
            return {
                adapter.name
                for adapter in adapters
                if any(self._found(adapter, pattern, composed) for pattern in adapter.patterns)
            }

        if not any(adapter.patterns for adapter in adapters):
            return set()
        return await asyncio.get_running_loop().run_in_executor(self._threads, search)

    def _found(self, adapter: Adapter, pattern: str, texts: Sequence[str]) -> bool:
        try:
            search = compile_pattern(pattern).search
            deadline = time.monotonic() + SEARCH_SECONDS
            return any(
                search(text, concurrent=True, timeout=max(deadline - time.monotonic(), 1e-6))
                for text in texts
            )
        except (TimeoutError, MemoryError):
            problem = f"took over {SEARCH_SECONDS} s on a prompt; simplify it"
        except ValueError as error:  # the node that read it has another version of the package
            problem = str(error)
        if pattern not in self._reported:
            self._reported.add(pattern)
            log.warning("The pattern %r of %s was passed over: it %s", pattern, adapter.name, problem)
        return False
