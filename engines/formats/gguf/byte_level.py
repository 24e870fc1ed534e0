"""Byte-level BPE. A GGUF file has the merges, but only a name for how text is split before them."""

from dataclasses import dataclass

from gguf import TokenType
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from engines.errors import ModelError
from engines.formats.gguf.families import GgufFamily
from engines.formats.gguf.metadata import Metadata
from engines.formats.gguf.vocabulary import Scheme, Vocabulary

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DEEPSEEK_WORDS = "|".join(
    [r"[!-/:-@\[-`{-~][A-Za-z]+", r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+", r" ?[\p{P}\p{S}]+[\r\n]*", _SPACES]
)


def _words(digits: str, marks: bool = False) -> str:
    """With `marks`, a combining mark counts as a letter."""
    letters = r"\p{L}\p{M}" if marks else r"\p{L}"
    word = f"[{letters}]+" if marks else f"{letters}+"
    return "|".join([_CONTRACTION, _LEAD + word, digits, rf" ?[^\s{letters}\p{{N}}]+[\r\n]*", _SPACES])


def _cased_words(digits: str, ending: str = "") -> str:
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"]
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


@dataclass(frozen=True)
class _Splitting:
    pattern: str | None = None  # GPT-2's if None
    first_patterns: tuple[str, ...] = ()  # these split the text before it
    lone_digits: bool = False
    nfc: bool = False
    whole_words: bool = False  # a word that is a token is taken as it is, whatever the merges would make
    adds_bos: bool = False


_LLAMA3 = _Splitting(_words(r"\p{N}{1,3}"), whole_words=True, adds_bos=True)
_QWEN2 = _Splitting(_words(r"\p{N}"), nfc=True)
SPLITTINGS = {
    "gpt-2": _Splitting(),
    "smollm": _Splitting(lone_digits=True),
    "starcoder": _Splitting(lone_digits=True),
    "refact": _Splitting(lone_digits=True),
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "smaug-bpe": _Splitting(_LLAMA3.pattern, whole_words=True),  # SmolLM3
    "dbrx": _Splitting(_LLAMA3.pattern),  # Phi-4, Granite 4
    "qwen2": _QWEN2,
    "qwen35": _Splitting(_words(r"\p{N}", marks=True), nfc=True),
    "deepseek-r1-qwen": _QWEN2,
    "tekken": _Splitting(_cased_words(r"\p{N}"), whole_words=True, adds_bos=True),  # Mistral
    "gpt-4o": _Splitting(_cased_words(r"\p{N}{1,3}", f"{_CONTRACTION}?")),  # Phi-4-mini
    "glm4": _Splitting(_LLAMA3.pattern, whole_words=True),
    "deepseek-v3": _Splitting(_DEEPSEEK_WORDS, (r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+")),
}


def byte_level(keys: Metadata, vocabulary: Vocabulary, family: GgufFamily) -> Scheme:
    name = keys.text("pre")
    if family.granite and name == "refact":
        # Granite 3.1 has Refact's tokens, so converters give it that name, but not its splitting.
        name = "gpt-2"
    splitting = SPLITTINGS.get(name)
    if splitting is None:
        keys.refuse("pre", f"is not a known pre-tokenizer; these are: {', '.join(SPLITTINGS)}")
    keys.require("add_space_prefix", False)

    steps: list[pre_tokenizers.PreTokenizer] = []
    if splitting.lone_digits:
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    steps += [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.first_patterns]
    if splitting.pattern:
        steps.append(pre_tokenizers.Split(Regex(splitting.pattern), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splitting.pattern))
    pipeline = Tokenizer(models.BPE(ignore_merges=splitting.whole_words))
    pipeline.pre_tokenizer = pre_tokenizers.Sequence(steps)
    pipeline.decoder = decoders.ByteLevel()
    if splitting.nfc:
        pipeline.normalizer = normalizers.NFC()
    return Scheme(pipeline, vocabulary.tokens, listed_merges(keys, vocabulary), splitting.adds_bos)


def listed_merges(keys: Metadata, vocabulary: Vocabulary) -> list[tuple[str, str]]:
    if "merges" not in keys and len(vocabulary.of_type(TokenType.NORMAL)) <= 256:
        return []
    known = set(vocabulary.tokens)
    merges = []
    for merge in keys.texts("merges"):
        left, _, right = merge.partition(" ")
        if left not in known or right not in known or left + right not in known:
            raise ModelError(f"the GGUF file's tokenizer has the merge {merge[:80]!r}, but not its tokens")
        merges.append((left, right))
    return merges
