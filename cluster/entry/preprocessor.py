"""Runs templates, tokenizers and grammars in the budget's sandboxes, which import this module too."""

import contextlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Concatenate, TypeVar

from cluster.budget.sandbox import OverBudget
from cluster.budget.work import RequestBudget
from cluster.entry.prompts import Prepared, check_tokens, prepare, tokenize
from cluster.protocol.errors import InvalidRequest
from cluster.protocol.request import Chat, Request
from cluster.text.grammar import subject_of
from cluster.text.language import Language
from cluster.text.pairs import PairReader, Pairs
from cluster.text.sentences import SentenceReader

T = TypeVar("T")
Tokens = tuple[int, ...]

QUICK_SCHEMA_BYTES = 8192  # the time to compile a schema can grow far faster than its size


class Preprocessor:
    def __init__(self, budget: RequestBudget) -> None:
        self._budget = budget

    async def prepare(
        self, request: Request, language: Language, context: int, answered: bool
    ) -> list[Prepared]:
        chats = [prompt for prompt in request.prompts if isinstance(prompt, Chat)]
        required = any(chat.tool_choice == "required" for chat in chats)
        strict = any(tool.strict for chat in chats for tool in chat.tools)
        arguments = (request, context, answered)
        if not (required or strict or request.constrained):
            with _refusing_prompt(chats, "prompt"):
                return await self._budget.in_sandbox(_prepare, language, *arguments)
        param, subject = subject_of(request.schema, request.constraint, required)
        slow = len(pickle.dumps((request.schema, [chat.tools for chat in chats]))) > QUICK_SCHEMA_BYTES
        slow = slow or len(pickle.dumps(request.constraint)) > QUICK_SCHEMA_BYTES
        with _refusing(f"compiling the grammar of {subject}", param):
            return await self._budget.in_sandbox(
                _prepare, language, *arguments, warm_up=_build_grammar_vocabulary, slow=slow
            )

    async def tokenize(self, prompt: Chat | str, language: Language) -> Tokens:
        with _refusing_prompt([prompt] if isinstance(prompt, Chat) else [], "text"):
            return await self._budget.in_sandbox(_tokenize, language, prompt)

    async def decode(self, tokens: Sequence[int], language: Language) -> str:
        with _refusing("decoding `tokens`", "tokens"):
            return await self._budget.in_sandbox(_decode, language, tokens)

    async def spell(
        self,
        param: str,
        function: Callable[Concatenate[Language, ...], T],
        language: Language,
        *arguments: object,
    ) -> T:
        with _refusing(f"reading `{param}`", param):
            return await self._budget.in_sandbox(function, language, *arguments)

    async def decode_known(self, tokens: Sequence[int], language: Language) -> str:
        """Decodes a prompt, passing over any token outside the vocabulary."""
        with _refusing("decoding `prompt`", "prompt"):
            return await self._budget.in_sandbox(_decode_known, language, tokens)

    async def sentences(
        self,
        inputs: Sequence[str | Tokens],
        reader: SentenceReader,
        context: int,
        truncate: bool,
        prompt: str,
    ) -> list[Tokens]:
        with _refusing("tokenizing `input`", "input"):
            return await self._budget.in_sandbox(_sentences, reader, inputs, context, truncate, prompt)

    async def pairs(self, pairs: Pairs, reader: PairReader, context: int) -> list[Tokens]:
        with _refusing("tokenizing `query` and `documents`", "documents"):
            return await self._budget.in_sandbox(PairReader.tokens, reader, pairs, context)


@contextlib.contextmanager
def _refusing(work: str, param: str) -> Iterator[None]:
    try:
        yield
    except OverBudget as error:
        raise InvalidRequest(f"{work} {error}; send less, or something simpler", param) from None


def _refusing_prompt(chats: Sequence[Chat], param: str) -> contextlib.AbstractContextManager[None]:
    if any(chat.images for chat in chats):
        return _refusing("decoding the images and rendering `messages`", "messages")
    if chats:
        return _refusing("rendering `messages` with the model's chat template", "messages")
    return _refusing(f"tokenizing `{param}`", param)


def _build_grammar_vocabulary(language: Language) -> None:
    with contextlib.suppress(ValueError):  # `prepare` meets it again, and explains it
        _ = language.tokenizer.for_grammars


def _prepare(language: Language, request: Request, context: int, answered: bool) -> list[Prepared]:
    return prepare(request, language, context, answered)


def _tokenize(language: Language, prompt: Chat | str) -> Tokens:
    return tokenize(prompt, language)


def _decode(language: Language, tokens: Sequence[int]) -> str:
    check_tokens(tokens, language, "tokens")
    return language.tokenizer.decode(tokens)


def _decode_known(language: Language, tokens: Sequence[int]) -> str:
    return language.tokenizer.decode([token for token in tokens if 0 <= token < language.vocab_size])


def _sentences(
    reader: SentenceReader, inputs: Sequence[str | Tokens], context: int, truncate: bool, prompt: str
) -> list[Tokens]:
    prompts = []
    for index, given in enumerate(inputs):
        label = f"`input[{index}]`" if len(inputs) > 1 else "`input`"
        prompts.append(reader.tokens(given, context, truncate, label, prompt))
    return prompts
