"""Builds the tokens of a prompt for fill-in-the-middle."""

from cluster.protocol.errors import InvalidRequest
from cluster.protocol.infill import Infill, Snippet
from cluster.text.fim import FimTokens
from cluster.text.tokenizer import Tokenizer

MARKER_TOKENS = 3


def infill_tokens(infill: Infill, tokenizer: Tokenizer, room: int, with_bos: bool) -> tuple[list[int], bool]:
    """Returns the prompt, and whether it was cut to `room` tokens.

    The oldest snippets go first. Then the code furthest from the cursor goes, down to three parts of prefix to one
    of suffix.
    """
    fim = tokenizer.fim
    if fim is None:
        raise InvalidRequest(
            f"`{infill.param}` needs a model that can fill in the middle, and this one has no tokens for that, such "
            "as <|fim_prefix|>; use a model for code, such as Qwen2.5-Coder",
            infill.param,
        )
    opening = tokenizer.opening_tokens if with_bos else []
    prefix = tokenizer.plain.encode_inner(fim.lead + infill.prefix)
    suffix = tokenizer.plain.encode_inner(infill.suffix)
    room = max(0, room - len(opening) - MARKER_TOKENS)
    cut = infill.may_cut and len(prefix) + len(suffix) > room
    if cut:
        suffix = suffix[: max(room // 4, room - len(prefix))]
        prefix = prefix[max(0, len(prefix) + len(suffix) - room) :]
    project, whole = _project(infill.snippets, fim, tokenizer, room - len(prefix) - len(suffix))
    if fim.middle is None:
        code = [fim.suffix, *suffix, fim.prefix, *prefix]
    else:
        code = [fim.prefix, *prefix, fim.suffix, *suffix, fim.middle]
    return [*opening, *project, *code], cut or not whole


def _project(
    snippets: tuple[Snippet, ...], fim: FimTokens, tokenizer: Tokenizer, room: int
) -> tuple[list[int], bool]:
    """Writes the newest snippets that fit as files of a repository, and says whether that is all of them."""
    encode = tokenizer.plain.encode_inner
    separator = [] if fim.file_separator is None else [fim.file_separator]
    start = [] if fim.repository is None else [fim.repository, *encode("project\n")]
    end = [*separator, *encode("file\n")] if separator else []  # editors don't send the edited file's name
    room -= len(start) + len(end)
    files = []
    for snippet in reversed(snippets):
        gap = "" if separator else "\n\n"
        file = [*separator, *encode(f"{snippet.filename}\n{snippet.text}{gap}")]
        room -= len(file)
        if room < 0:
            break
        files.append(file)
    tokens = [token for file in reversed(files) for token in file]
    return [*start, *tokens, *end] if files else [], len(files) == len(snippets)
