"""A sentence model's input, tokenized as sentence-transformers would."""

from typing import TYPE_CHECKING

from cluster.protocol.errors import ContextExceeded, InvalidRequest
from cluster.text.language import Language
from cluster.text.tokenizer import PIECE_CHARACTERS, Tokenizer

if TYPE_CHECKING:  # it imports torch, which a sandbox does without
    from engines.sentence.recipe import Recipe

CUT_TOKENS = 64  # cutting a text may change this many of its last tokens


class SentenceReader:
    def __init__(self, language: Language, recipe: "Recipe") -> None:
        self._tokenizer = language.tokenizer
        self._vocab_size = language.vocab_size
        self._prefix = recipe.prefix
        self._prompts = recipe.prompts
        self._lower_case = recipe.lower_case
        bare = self._tokenizer.encode("a", add_special_tokens=False)
        framed = self._tokenizer.encode("a", add_special_tokens=True)
        # How many special tokens follow a text. Truncation keeps them.
        self._closing = framed[::-1].index(bare[-1]) if bare else 0

    def prompt(self, name: str) -> str:
        """Returns the model's prompt of that name or, for an empty name, its default prompt."""
        if not name:
            return self._prefix
        if name not in self._prompts:
            known = ", ".join(self._prompts) or "none"
            raise InvalidRequest(f"the model has no prompt {name[:200]!r}. It has: {known}.", "prompt_name")
        return self._prompts[name]

    def tokens(
        self, given: str | tuple[int, ...], context: int, truncate: bool, label: str, prompt: str
    ) -> tuple[int, ...]:
        """Tokenizes one input behind the prompt, or takes its token ids as they are.

        `label` names the input in an error.
        """
        if isinstance(given, str):
            text = (prompt + given).lower() if self._lower_case else prompt + given
            tokens, whole = start_of(self._tokenizer, text, context, add_special_tokens=True)
        else:
            tokens = given
            whole = True
        if not tokens:
            raise InvalidRequest(f"{label} is empty", "input")
        if not 0 <= min(tokens) <= max(tokens) < self._vocab_size:
            raise InvalidRequest(
                f"{label} has a token outside the vocabulary of {self._vocab_size}. "
                "Send text, or ids from this model's own tokenizer.",
                "input",
            )
        if len(tokens) <= context:
            return tokens
        if not truncate:
            count = len(tokens) if whole else f"at least {len(tokens) - CUT_TOKENS}"
            raise ContextExceeded(
                f"This model's maximum context length is {context} tokens, but {label} has {count} tokens. "
                "Shorten it, split it, or have it cut with `truncate_prompt_tokens: -1` (Ollama's `truncate`).",
                "input",
            )
        closing = min(self._closing, context) if isinstance(given, str) else 0
        return tokens[: context - closing] + tokens[len(tokens) - closing :]


def start_of(
    tokenizer: Tokenizer, text: str, context: int, add_special_tokens: bool = False
) -> tuple[tuple[int, ...], bool]:
    """Tokenizes enough of the text to overfill the context, and says whether that was all of it."""
    enough = context + CUT_TOKENS
    step = min(8 * enough, PIECE_CHARACTERS)
    counts = tokenizer.running_counts(text, step) if len(text) > step else ()
    for end, count in counts:
        if count > enough:
            tokens = tuple(tokenizer.encode(text[:end], add_special_tokens))
            if len(tokens) > enough:
                return tokens, end == len(text)
            break  # the pieces overstate, as when they cut a long word that is one unknown token
    return tuple(tokenizer.encode(text, add_special_tokens)), True
