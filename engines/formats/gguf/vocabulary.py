"""What the two kinds of embedded tokenizer have in common."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenizers import Tokenizer


@dataclass(frozen=True)
class Vocabulary:
    tokens: Sequence[str]
    types: Sequence[float]  # of gguf.TokenType

    def of_type(self, *types: int) -> list[int]:
        return [number for number, kind in enumerate(self.types) if kind in types]


@dataclass(frozen=True)
class Scheme:
    """A tokenizer in parts.

    The `tokenizers` package takes seconds to load and save a large BPE model. So `pipeline` has an empty one,
    and the tokens and merges join it as JSON.
    """

    pipeline: Tokenizer
    tokens: Sequence[str]
    merges: Sequence[tuple[str, str]]
    adds_bos: bool  # unless the file says otherwise
