"""Model names: `org/repo` or a folder, with an optional `:precision`."""

from engines.errors import ModelError
from engines.precision import Precision


class NoSuchModel(ModelError):
    """Nothing has that name, as opposed to a model that is there and can't be served."""


def split_precision(text: str) -> tuple[str, str]:
    """Returns the name and the precision, which is empty if the text doesn't end in one."""
    name, colon, suffix = text.rpartition(":")
    return (name, suffix.lower()) if colon and suffix.lower() in set(Precision) else (text, "")
