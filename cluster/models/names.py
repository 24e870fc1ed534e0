"""Model names: `org/repo` or a folder, with an optional `:precision`."""

import os
from pathlib import Path

from engines.precision import Precision


def typed_path(text: str | Path) -> Path:
    """`Path.expanduser` raises on a `~name` that is no user's."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def split_precision(text: str) -> tuple[str, str]:
    """The precision is empty if the text doesn't end in one."""
    name, colon, suffix = text.rpartition(":")
    return (name, suffix.lower()) if colon and suffix.lower() in set(Precision) else (text, "")
