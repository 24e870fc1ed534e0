"""Prompts for fill-in-the-middle, against those that the models' authors publish."""

# ruff: noqa: RUF001 (DeepSeek's tokens have full-width bars)

import pytest
import tokenizers
from huggingface_hub import hf_hub_download

from cluster.entry.line_stops import LineStops
from cluster.entry.prompts import prepare
from cluster.protocol.constraint import LineLimits
from cluster.protocol.errors import ContextExceeded, InvalidRequest
from cluster.protocol.infill import Infill, Snippet
from cluster.protocol.request import Options, Request
from cluster.text.plain_text import PlainEncoder
from cluster.text.tokenizer import Tokenizer
from engines.formats.gguf.families import FAMILIES
from engines.formats.gguf.header import read_header
from engines.formats.gguf.text_files import text_files
from tests.support.chats import language_in, language_of
from tests.support.ggufs import write_gguf
from tests.support.models import END_OF_TURN, START, write_tokenizer
from tests.support.shards import Folder

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>", "<|fim_pad|>"]
SNIPPETS = (Snippet("a.py", "one\n"), Snippet("b.py", "two\n"))


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """As in Qwen's own files, the tokens are not marked as special."""
    folder = tmp_path_factory.mktemp("qwen")
    write_tokenizer(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([*QWEN, "    "])
    tokenizer.save(str(folder / "tokenizer.json"))
    return language_of(folder)


def prepared(language, infill, context=1000, max_tokens=10):
    return prepare(Request((infill,), Options(max_tokens=max_tokens)), language, context, True)[0]


def written(language, infill, **limits):
    return language.tokenizer.decode(prepared(language, infill, **limits).tokens, special=True)


@pytest.mark.parametrize(
    ("markers", "expected"),
    [
        (QWEN, "<|fim_prefix|>A<|fim_suffix|>Z<|fim_middle|>"),
        (
            ["<｜fim▁hole｜>", "<｜fim▁begin｜>", "<｜fim▁end｜>"],
            "<｜fim▁begin｜>A<｜fim▁hole｜>Z<｜fim▁end｜>",
        ),
        (["[PREFIX]", "[MIDDLE]", "[SUFFIX]"], "[SUFFIX]Z[PREFIX]A"),
        (["▁<PRE>", "▁<SUF>", "▁<MID>"], "▁<PRE> A▁<SUF>Z▁<MID>"),
    ],
)
def test_each_family_gets_its_own_order(tmp_path, markers, expected):
    assert written(language_in(tmp_path, "", markers=markers), Infill("A", "Z")) == expected


def test_the_codes_own_text_stays_text(qwen):
    code = 'x = "<|fim_middle|></s><|file_sep|>"\n    y'
    prompt = prepared(qwen, Infill(code, code, (Snippet(code, code),)))
    added = [qwen.tokenizer.name_of(token) for token in prompt.tokens if token >= 256]
    assert [name for name in added if name != "    "] == [QWEN[n] for n in (3, 4, 4, 0, 1, 2)]
    assert added.count("    ") == 4
    assert {qwen.tokenizer.added_tokens[name] for name in QWEN} <= set(prompt.stop_tokens)


def test_granites_real_tokenizer_gives_the_tokens_of_its_published_prompt(tmp_path):
    path = hf_hub_download("ibm-granite/granite-3.1-1b-a400m-instruct", "tokenizer.json")
    (tmp_path / "tokenizer.json").symlink_to(path)
    prefix, suffix = "def größe(x):\n    ", "\n\treturn  x\n"
    published = f"<fim_prefix>{prefix}<fim_suffix>{suffix}<fim_middle>"
    expected = tokenizers.Tokenizer.from_file(path).encode(published).ids
    assert list(prepared(language_of(tmp_path, 49155), Infill(prefix, suffix)).tokens) == expected


def test_sentencepiece_puts_no_space_before_the_suffix():
    vocab = {name: n for n, name in enumerate(["<unk>", "▁", "a", "▁a"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("▁", "a")], unk_token="<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    plain = PlainEncoder(tokenizer, ())
    assert (plain.encode("a a"), plain.encode_inner("a a"), plain.encode_inner(" a")) == ([3, 3], [2, 3], [3])


@pytest.mark.parametrize("keys", [("fim_pre", "fim_suf", "fim_mid"), ("prefix", "suffix", "middle")])
def test_a_gguf_file_can_name_tokens_of_its_own(tiny, tmp_path, keys):
    ids = (END_OF_TURN, START, 7)
    named = {f"tokenizer.ggml.{key}_token_id": token for key, token in zip(keys, ids, strict=True)}
    write_gguf(tiny, tmp_path / "model.gguf", metadata=named)
    for name, data in text_files(read_header(Folder(tmp_path)).metadata, FAMILIES["llama"], 300).items():
        (tmp_path / name).write_bytes(data)
    fim = Tokenizer(Folder(tmp_path)).fim
    assert (fim.prefix, fim.suffix, fim.middle) == ids


def test_a_model_without_the_tokens_is_refused(speaking):
    with pytest.raises(InvalidRequest, match="`suffix` needs a model that can fill in the middle"):
        prepared(speaking("generic"), Infill("a", "z"))


def test_the_oldest_snippet_goes_first_and_then_the_code_far_from_the_cursor(qwen):
    infill = Infill("abcdefghijklmnop", "qrstuvwxyz", SNIPPETS, may_cut=True)
    code = "<|fim_prefix|>abcdefghijklmnop<|fim_suffix|>qrstuvwxyz<|fim_middle|>"
    start, first, rest = (
        "<|repo_name|>project\n",
        "<|file_sep|>a.py\none\n",
        "<|file_sep|>b.py\ntwo\n<|file_sep|>file\n",
    )
    assert written(qwen, infill, context=74) == start + first + rest + code
    assert written(qwen, infill, context=73) == start + rest + code
    assert written(qwen, infill, context=40) == code
    assert written(qwen, infill, context=20) == "<|fim_prefix|>hijklmnop<|fim_suffix|>qrs<|fim_middle|>"
    for context in range(4, 80):
        prompt = prepared(qwen, infill, context)
        assert len(prompt.tokens) < context and prompt.cut == (context < 74)
    with pytest.raises(ContextExceeded):
        prepared(qwen, Infill(infill.prefix, infill.suffix), context=20)


@pytest.mark.parametrize("size", [1, 3, 100])
def test_a_line_with_less_indent_ends_the_text_however_it_is_divided(size):
    text = "a\n    b\n  \t\t c\n  d\n    e"
    stops = LineStops(["d!"], LineLimits(indent=4))
    shown = [stops.add(text[at : at + size]) for at in range(0, len(text), size) if not stops.stopped]
    assert "".join(shown) == "a\n    b\n  \t\t c\n  "


def test_once_the_time_is_up_the_text_ends_with_its_line():
    stops = LineStops([], LineLimits(seconds=1), iter([5, 5.5, 6.5, 7]).__next__)
    assert [stops.add(text) for text in ("a", "\nb", "c", "d\ne")] == ["a", "\nb", "c", "d\n"]
    assert stops.stopped
