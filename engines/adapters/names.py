"""Whether an adapter's recorded base is the model at hand. Shapes can't tell a model from its fine-tunes."""

import re
from collections.abc import Iterable

_SNAPSHOT = re.compile(r"models--([^/]+?)--([^/]+)/snapshots/[^/]+$")  # in the hub client's cache
# What a copy's name adds to the original's: its format, or its quantization.
_PACKAGING = re.compile(
    r"[-_.](gguf|hf|unsloth|bnb|awq|gptq|mlx|fp?(8|16|32)|bf16|int[48]|w\da\d+|[48]-?bit|(ud-)?i?q\d)(?![a-z\d]).*"
)


def same_base(recorded: str, names: Iterable[str]) -> bool:
    """Says whether an adapter's recorded base is one of the model's names: in the API, or its folder.

    An adapter that records no base fits any.
    """
    return not recorded or any(_forms(recorded) & _forms(name) for name in names if name)


def _forms(name: str) -> set[str]:
    """Returns the bare name with and without its owner, which a GGUF's name often begins with."""
    path = _SNAPSHOT.sub(r"\1/\2", name.replace("\\", "/").rstrip("/").lower())
    *owners, stem = path.split("/")
    stem = _PACKAGING.sub("", stem.partition(":")[0]).removeprefix("meta-")
    return {re.sub(r"[-_ ]", "", owner + stem) for owner in ("", *owners[-1:])}
