"""A prompt for fill-in-the-middle."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Snippet:
    """Code from elsewhere in the project."""

    filename: str
    text: str


@dataclass(frozen=True)
class Infill:
    """Asks for the text between a prefix and a suffix."""

    prefix: str
    suffix: str
    snippets: tuple[Snippet, ...] = ()  # the oldest first
    may_cut: bool = False  # what doesn't fit the context is left out, and not refused
    param: str = "suffix"  # the request's field, for errors
