"""The tokens with which models fill in the middle of a text."""

# ruff: noqa: RUF001 (DeepSeek's tokens have full-width bars)

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class FimNames:
    """One family's tokens. Without `middle`, the suffix comes first and the answer goes on from the prefix."""

    prefix: str
    suffix: str
    middle: str
    lead: str = ""  # comes before the prefix's text


FAMILIES = (
    FimNames("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    FimNames("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    FimNames("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    FimNames("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    FimNames("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM-4.5
    FimNames("▁<PRE>", "▁<SUF>", "▁<MID>", lead=" "),  # Code Llama
    FimNames("[PREFIX]", "[SUFFIX]", ""),  # Codestral
)
REPOSITORIES = ("<|repo_name|>", "<|fim_repo|>", "<repo_name>", "<reponame>")
FILE_SEPARATORS = ("<|file_sep|>", "<|file_separator|>", "<file_sep>")
ENDS = ("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "▁<EOT>", "<|EOT|>", "[MIDDLE]")


@dataclass(frozen=True)
class FimTokens:
    prefix: int
    suffix: int
    middle: int | None
    lead: str
    repository: int | None
    file_separator: int | None
    markers: frozenset[int]  # all of these, and the other tokens that end a middle


def find_fim_tokens(id_of: Callable[[str], int | None], settings: Mapping[str, Any]) -> FimTokens | None:
    """Looks for a known family's tokens, and then for those that tokenizer_config.json or a GGUF file names."""

    def declared(role: str) -> str:
        name = settings.get(f"{role}_token")
        return name if isinstance(name, str) else ""

    def first(*names: str) -> int | None:
        found = (id_of(name) for name in names if name)
        return next((token for token in found if token is not None), None)

    own = FimNames(declared("prefix"), declared("suffix"), declared("middle"))
    for names in (*FAMILIES, own) if own.middle else FAMILIES:
        prefix = first(names.prefix)
        suffix = first(names.suffix)
        middle = first(names.middle)
        if prefix is None or suffix is None or (names.middle and middle is None):
            continue
        repository = first(declared("fim_rep"), *REPOSITORIES)
        separator = first(declared("fim_sep"), *FILE_SEPARATORS)
        markers = [
            prefix,
            suffix,
            middle,
            repository,
            separator,
            first(declared("fim_pad")),
            *map(id_of, ENDS),
        ]
        return FimTokens(
            prefix=prefix,
            suffix=suffix,
            middle=middle,
            lead=names.lead,
            repository=repository,
            file_separator=separator,
            markers=frozenset(token for token in markers if token is not None),
        )
    return None
