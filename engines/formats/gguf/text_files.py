"""Turns a GGUF file's embedded tokenizer into the files that a Hugging Face checkpoint has."""

import json
from collections.abc import Mapping
from typing import Any

from gguf import TokenType

from engines.formats.gguf.byte_level import byte_level
from engines.formats.gguf.families import GgufFamily
from engines.formats.gguf.metadata import Metadata
from engines.formats.gguf.sentence_piece import sentence_piece
from engines.formats.gguf.vocabulary import Scheme, Vocabulary

ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "eot": "eot", "eom": "eom"}
# The tokens for fill-in-the-middle, each with its key and the key's older form
FIM_ROLES = {
    "prefix": ("fim_pre", "prefix"),
    "suffix": ("fim_suf", "suffix"),
    "middle": ("fim_mid", "middle"),
    "fim_pad": ("fim_pad",),
    "fim_rep": ("fim_rep",),
    "fim_sep": ("fim_sep",),
}
# A file often names only one of the tokens that end a turn.
ENDS_OF_TURN = {
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<|end|>",
    "<end_of_turn>",
    "<eos>",
    "<turn|>",
}
# gpt-oss's <|end|> only ends one message of its turn, and Gemma 4 opens a tool's response once it has called.
OWN_ENDS_OF_TURN = {
    "gpt_oss": {"<|return|>", "<|call|>", "<|endoftext|>"},
    "gemma4_text": {*ENDS_OF_TURN, "<|tool_response>"},
}
# llama.cpp's names under general.sampling, and transformers'
SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")


def token_ids(metadata: Metadata, count: int) -> dict[str, int]:
    """Returns the special tokens' ids by role. Writers mark a role that has no token with an id out of range."""
    found = {role: metadata.get(f"tokenizer.ggml.{key}_token_id") for role, key in ROLES.items()}
    return {role: number for role, number in found.items() if type(number) is int and 0 <= number < count}


def text_files(metadata: Metadata, family: GgufFamily, vocab_size: int) -> dict[str, bytes]:
    keys = metadata.under("tokenizer.ggml")
    kind = keys.text("model")
    if kind not in ("gpt2", "llama", "gemma4"):
        keys.refuse("model")
    tokens = keys.texts("tokens")
    if not 0 < len(tokens) <= vocab_size:
        keys.refuse("tokens", f"doesn't fit an embedding of {vocab_size} rows")
    vocabulary = Vocabulary(tokens, keys.numbers("token_type", len(tokens)))
    scheme = byte_level(keys, vocabulary, family) if kind == "gpt2" else sentence_piece(keys, vocabulary)

    ids = token_ids(metadata, len(tokens))
    if kind == "llama":  # SentencePiece's own defaults
        usual = {"bos": 1, "eos": 2}
        ids = {role: n for role, n in usual.items() if n in vocabulary.of_type(TokenType.CONTROL)} | ids
    special = {*vocabulary.of_type(TokenType.CONTROL, TokenType.UNKNOWN)}
    added = special.union(vocabulary.of_type(TokenType.USER_DEFINED))
    ends = OWN_ENDS_OF_TURN.get(family.model_type, ENDS_OF_TURN)
    stops = {number for number in added if tokens[number] in ends}
    stops |= {ids[role] for role in ("eos", "eot", "eom") if role in ids}
    # Old files mark these as ordinary, though templates spell them out.
    special |= stops | ({ids["bos"]} if "bos" in ids else set())

    strips = family.model_type == "phi3" and kind == "llama"  # its tokens swallow the space that follows
    tokenizer = _tokenizer(scheme, {number: number in special for number in sorted(added | special)}, strips)
    before = [ids["bos"]] if keys.flag("add_bos_token", scheme.adds_bos) and "bos" in ids else []
    after = [ids["eos"]] if keys.flag("add_eos_token", False) and "eos" in ids else []
    tokenizer["post_processor"] = _post_processor(scheme, before, after)

    settings = {f"{r}_token": scheme.tokens[ids[r]] for r in ("bos", "eos", "unk", "pad") if r in ids}
    settings |= _fim_tokens(metadata, scheme)
    template = metadata.text("tokenizer.chat_template", "")
    if template:
        settings["chat_template"] = template
    generation = {"bos_token_id": ids.get("bos"), "eos_token_id": sorted(stops)}
    files = {
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": settings,
        "generation_config.json": generation | _sampling(metadata),
    }
    return {
        name: json.dumps(value, ensure_ascii=False, check_circular=False, separators=(",", ":")).encode()
        for name, value in files.items()
    }


def _fim_tokens(metadata: Metadata, scheme: Scheme) -> dict[str, str]:
    found: dict[str, str] = {}
    for role, keys in FIM_ROLES.items():
        for key in keys:
            number = metadata.get(f"tokenizer.ggml.{key}_token_id")
            if type(number) is int and 0 <= number < len(scheme.tokens):
                found.setdefault(f"{role}_token", scheme.tokens[number])
    return found


def _sampling(metadata: Metadata) -> dict[str, Any]:
    found = {name: metadata.get(f"general.sampling.{key}") for key, name in SAMPLING.items()}
    return {name: value for name, value in found.items() if isinstance(value, int | float)}


def _tokenizer(scheme: Scheme, added: Mapping[int, bool], strips: bool) -> dict[str, Any]:
    """Makes tokenizer.json. `added` says of each token that is matched whole whether it is special."""
    tokenizer: dict[str, Any] = json.loads(scheme.pipeline.to_str())
    texts = scheme.tokens
    vocab = {text: number for number, text in enumerate(texts)}
    vocab |= {texts[number]: number for number in added}  # of two with one text, the added one wins
    tokenizer["model"] |= {"vocab": vocab, "merges": scheme.merges}
    tokenizer["added_tokens"] = [
        {
            "id": number,
            "content": texts[number],
            "special": special,
            "normalized": False,
            "single_word": False,
            "lstrip": False,
            "rstrip": strips and texts[number] not in PHI3_UNSTRIPPED,
        }
        for number, special in added.items()
        if texts[number] and vocab[texts[number]] == number
    ]
    return tokenizer


def _post_processor(scheme: Scheme, before: list[int], after: list[int]) -> dict[str, Any] | None:
    if not before and not after:
        return None

    def specials(numbers: list[int]) -> list[dict[str, Any]]:
        return [{"SpecialToken": {"id": scheme.tokens[number], "type_id": 0}} for number in numbers]

    def wrapped(sequence: str) -> list[dict[str, Any]]:
        return [*specials(before), {"Sequence": {"id": sequence, "type_id": 0}}, *specials(after)]

    texts = {scheme.tokens[number]: number for number in before + after}
    return {
        "type": "TemplateProcessing",
        "single": wrapped("A"),
        "pair": wrapped("A") + wrapped("B"),
        "special_tokens": {text: {"id": text, "ids": [n], "tokens": [text]} for text, n in texts.items()},
    }
