"""Experts' patterns. Unlike `re`, the `regex` package can give up on time, and lets other threads run."""

import functools

import regex


@functools.lru_cache(4096)
def compile_pattern(text: str) -> regex.Pattern[str]:
    """`^` and `$` match at every line. Raises ValueError."""
    try:
        return regex.compile(text, regex.MULTILINE)
    except (regex.error, RecursionError, OverflowError, ValueError) as error:
        raise ValueError(f"is not a regular expression: {error}") from None
