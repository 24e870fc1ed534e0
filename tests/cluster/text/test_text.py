"""Tokenizers and templates, against transformers."""

import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from cluster.models.folder import Folder
from cluster.protocol.errors import InvalidRequest
from cluster.text.template import ChatTemplate
from cluster.text.tokenizer import Detokenizer, Tokenizer
from tests.support.chats import language_in
from tests.support.models import END, VOCAB, text_of, write_tokenizer

MESSAGES = [
    {"role": "user", "content": "<b>é</b> {{ 1 + 1 }}"},
    {"role": "assistant", "content": " 🦙 "},
    {"role": "user", "content": "more"},
]


@pytest.fixture(scope="module")
def bytewise(tiny):
    return Tokenizer(Folder(tiny))


def streamed(tokenizer, tokens, before=()):
    detokenizer = Detokenizer(tokenizer, before)
    return [*map(detokenizer.add, tokens), detokenizer.flush()]


def with_template(folder, source):
    write_tokenizer(folder)
    (folder / "chat_template.jinja").write_text(source)
    return ChatTemplate(Folder(folder))


def test_a_character_split_over_tokens_arrives_whole(bytewise):
    assert streamed(bytewise, "🦙龘".encode()) == ["", "", "", "🦙", "", "", "龘", ""]


pieces = st.one_of(
    st.text(max_size=3).map(lambda text: list(text.encode())),
    st.tuples(st.integers(0, VOCAB - 1), st.sampled_from([1, 1, 14, 15, 40])).map(lambda p: [p[0]] * p[1]),
)


@given(st.lists(pieces, max_size=8))
def test_streamed_text_equals_the_whole_even_for_broken_bytes(bytewise, parts):
    tokens = [token for part in parts for token in part]
    assert "".join(streamed(bytewise, tokens)) == text_of(tokens)


def test_a_sentencepiece_word_keeps_its_space_after_a_prompt_or_a_special_token(tmp_path):
    built = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "▁b": 1, "?": 2}, "?"))
    built.decoder = tokenizers.decoders.Metaspace()
    built.add_special_tokens(["<s>"])
    built.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(Folder(tmp_path))
    assert "".join(streamed(tokenizer, [0, 3, 1])) == "a b"
    assert "".join(streamed(tokenizer, [1], [0])) == " b"


def test_a_huge_text_is_counted_without_encoding_all_of_it(bytewise):
    assert 4096 < bytewise.count_beyond("a " * 4_000_000, 4096) < 1_000_000
    assert bytewise.count_beyond("a " * 4000, 4096) is None


def test_a_real_models_prompt_is_transformers(smol):
    expected = AutoTokenizer.from_pretrained(smol).apply_chat_template(MESSAGES, add_generation_prompt=True)
    text = ChatTemplate(Folder(smol)).render(MESSAGES, {})
    assert Tokenizer(Folder(smol)).encode(text, add_special_tokens=False) == expected["input_ids"]


def test_the_template_dialect_is_transformers(tmp_path):
    source = """{{ bos_token }}
    {% for m in messages %}
      {% if loop.index > 2 %}{% break %}{% endif %}
      {% generation %}{{ m | tojson }}{% endgeneration %} {{ m | tojson(indent=1) }} {{ mood }}
    {% endfor %}{{ strftime_now('%Y') | length }}{{ tools is none }}{{ eos_token }}"""
    ours = with_template(tmp_path, source).render(MESSAGES, {"mood": "calm"})
    theirs = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        MESSAGES, tokenize=False, mood="calm"
    )
    assert ours == theirs


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% if %}", "template is broken"),
    ],
)
def test_a_template_that_fails_is_a_clear_error(tmp_path, source, message):
    with pytest.raises(InvalidRequest, match=message):
        with_template(tmp_path, source).render(MESSAGES, {})


def test_a_template_may_keep_a_list_of_its_own_and_write_what_map_gives(tmp_path):
    source = (
        "{% set ids = [1] %}{% set _ = ids.append(2) %}{{ ids.pop(0) }} {{ ids | map('string') | tojson }}"
    )
    assert with_template(tmp_path, source).render(MESSAGES, {}) == '1 ["2"]'


def test_a_base_model_has_no_chat(tmp_path):
    with pytest.raises(InvalidRequest, match=r"no chat template.*/v1/completions"):
        ChatTemplate(Folder(tmp_path)).render(MESSAGES, {})


def test_stop_tokens_come_from_every_file(tmp_path):
    write_tokenizer(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 9]}))
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": 3}))
    assert Tokenizer(Folder(tmp_path)).stop_tokens == (3, 7, 9, END)


def test_gpt_oss_stops_at_a_call_and_not_at_the_end_of_a_message(tmp_path):
    added = language_in(tmp_path, "").tokenizer.added_tokens
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [added["<|end|>"]]}))
    assert {*Tokenizer(Folder(tmp_path)).stop_tokens} == {END, added["<|call|>"], added["<|return|>"]}


def test_a_byte_level_tokens_bytes_are_llguidances(smol):
    tokenizer = Tokenizer(Folder(smol), 49160)
    theirs = [tokenizer.for_grammars.decode_bytes([token]) for token in range(49152)]
    # llguidance marks a special token with a first byte of 0xFF, so it can't give that byte.
    assert all(
        tokenizer.bytes_of(n) == data for n, data in enumerate(theirs) if tokenizer.bytes_of(n) != b"\xff"
    )
    assert tokenizer.bytes_of(49159) == b""


def test_a_sentencepiece_tokens_bytes_keep_its_space_and_its_fallback(tmp_path):
    vocab = {"▁a": 0, "b": 1, "▁": 2, "<0xC3>": 3, "<0xA9>": 4}
    built = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], byte_fallback=True))
    steps = tokenizers.decoders
    built.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    built.save(str(tmp_path / "tokenizer.json"))
    assert list(map(Tokenizer(Folder(tmp_path)).bytes_of, range(5))) == [b" a", b"b", b" ", b"\xc3", b"\xa9"]
