"""Reads the file of `--experts`."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Expert:
    name: str
    source: str  # an absolute folder, or a repository on the hub
    examples: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()
    sampling: str = ""  # a JSON object, with the fields of `request.Options`


def read_experts(path: Path) -> list[Expert]:
    """Raises SetupError, with the mistake's place."""
    raise NotImplementedError
