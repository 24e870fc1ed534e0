import io
import json
import random

import pytest
import sentencepiece
from gguf import TokenType
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from engines.errors import ModelError
from engines.formats.gguf.families import FAMILIES
from engines.formats.gguf.header import read_header
from engines.formats.gguf.text_files import text_files
from tests.support.ggufs import open_gguf, tokenizer_keys
from tests.support.models import END, END_OF_TURN, SMOL, START, TEMPLATE
from tests.support.shards import Folder

FRAGMENTS = [
    *"The quick brown fox isn't what THEY'RE there thinking about in another nation".split(),  # noqa: SIM905
    *["1", "2024", "3.14159", "1,000,000", "x²", "٣٤", "def f(x):\n    return x**2", "a[i]+=b->c;", "//"],
    *[" ", " ", " ", "  ", "     ", " " * 21, "\n", "\n\n", "\r\n", "\t", "\u00a0"],
    *["🙂", "👩\u200d👩\u200d👧", "你好世界", "こんにちは", "한국어", "naïve", "e\u0301", "Привет"],
]
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def texts(count, *extra):
    rng = random.Random(0)
    return ["".join(rng.choices([*FRAGMENTS, *extra], k=rng.randint(1, 12))) for _ in range(count)]


@pytest.fixture
def tokenizer_of(write):
    def make(keys, architecture="llama"):
        unset = {f"tokenizer.ggml.{role}_token_id": None for role in ("bos", "eos")}
        metadata = read_header(Folder(write(metadata=unset | keys).parent)).metadata
        return Tokenizer.from_buffer(text_files(metadata, FAMILIES[architecture], 2**20)["tokenizer.json"])

    return make


@pytest.mark.parametrize(
    ("repo", "architecture", "pre"), [(SMOL, "llama", "smollm"), (GRANITE, "granite", "refact")]
)
def test_byte_level_tokens_equal_the_real_tokenizers(tokenizer_of, repo, architecture, pre):
    path = hf_hub_download(repo, "tokenizer.json")
    real = Tokenizer.from_file(path)
    made = tokenizer_of(tokenizer_keys(path, pre), architecture)
    for text in texts(500, *(token.content for token in real.get_added_tokens_decoder().values())):
        ids = real.encode(text).ids
        assert made.encode(text).ids == ids
        assert made.decode(ids) == real.decode(ids)


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "I|'|M| camelCase|'s| | 12345|./|\n"),
        ("smollm", "I|'|M| camelCase|'s|  |1|2|3|4|5|./|\n"),
        ("llama-bpe", "I|'M| camelCase|'s| | |123|45|./\n"),
        ("qwen2", "I|'M| camelCase|'s| | |1|2|3|4|5|./\n"),
        ("tekken", "I|'M| camel|Case|'s| | |1|2|3|4|5|./\n"),
        ("gpt-4o", "I'M| camel|Case's| | |123|45|./\n"),
    ],
)
def test_each_pre_tokenizer_splits_in_its_own_way(tokenizer_of, pre, words):
    text = words.replace("|", "")
    pieces = tokenizer_of({"tokenizer.ggml.pre": pre}).pre_tokenizer.pre_tokenize_str(text)
    assert "|".join(text[start:end] for _, (start, end) in pieces) == words


def test_only_qwen_composes_accents(tokenizer_of):
    for pre, expected in [("qwen2", "\u00e9"), ("llama-bpe", "e\u0301")]:
        assert bytes(tokenizer_of({"tokenizer.ggml.pre": pre}).encode("e\u0301").ids).decode() == expected


def train(prefixed, symbols):
    """A SentencePiece model with Llama's and Gemma's settings, and its GGUF keys."""
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(text for text in texts(600) if "你" not in text),
        model_writer=file,
        model_type="bpe",
        vocab_size=500,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        add_dummy_prefix=prefixed,
        user_defined_symbols=symbols,
        control_symbols=["<|end|>"],
        num_threads=1,
        minloglevel=2,
    )
    real = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())

    def kind(number):
        kinds = {
            TokenType.UNKNOWN: real.is_unknown(number),
            TokenType.CONTROL: real.is_control(number),
            TokenType.BYTE: real.is_byte(number),
            TokenType.USER_DEFINED: real.id_to_piece(number) in symbols,
        }
        return int(next((kind for kind, holds in kinds.items() if holds), TokenType.NORMAL))

    numbers = range(real.vocab_size())
    return real, {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [real.id_to_piece(number) for number in numbers],
        "tokenizer.ggml.scores": [real.get_score(number) for number in numbers],
        "tokenizer.ggml.token_type": [kind(number) for number in numbers],
        "tokenizer.ggml.add_space_prefix": prefixed,
    }


@pytest.mark.parametrize(("prefixed", "symbols"), [(True, []), (False, ["<b>", "\n\n", "▁▁", "▁▁▁"])])
def test_sentencepiece_tokens_equal_the_librarys(tokenizer_of, prefixed, symbols):
    real, keys = train(prefixed, symbols)
    made = tokenizer_of(keys)
    for text in texts(1500, "<b>", "<0x41>", "unseen"):
        ids = real.encode(text, add_bos=True)
        assert made.encode(text).ids == ids
        assert made.decode(ids) == text


def test_phi3s_control_tokens_swallow_the_space_after_them(tokenizer_of):
    real, keys = train(True, [])
    end = [real.bos_id(), real.piece_to_id("<|end|>")]
    assert tokenizer_of(keys, "phi3").encode("<|end|>\nfox").ids == end + real.encode("fox")
    assert tokenizer_of(keys, "llama").encode("<|end|>\nfox").ids == end + real.encode("\nfox")


@pytest.mark.parametrize(
    ("pre", "add_bos", "start"),
    [("gpt-2", None, []), ("gpt-2", True, [START]), ("llama-bpe", None, [START]), ("llama-bpe", False, [])],
)
def test_bos_is_added_as_the_file_or_else_its_kind_says(write, pre, add_bos, start):
    files = open_gguf(
        write(metadata={"tokenizer.ggml.pre": pre, "tokenizer.ggml.add_bos_token": add_bos})
    ).text_files()
    tokenizer = Tokenizer.from_buffer(files["tokenizer.json"])
    assert tokenizer.encode("a<eot>").ids == [*start, 97, END_OF_TURN]
    assert tokenizer.encode("a", add_special_tokens=False).ids == [97]


def test_a_user_defined_token_is_matched_whole_and_shown(tokenizer_of):
    tokenizer = tokenizer_of({"tokenizer.ggml.token_type": [1] * 256 + [3, 3, 4]})
    assert tokenizer.encode("<s><eot>").ids == [START, END_OF_TURN]
    assert tokenizer.decode([START, END_OF_TURN]) == "<eot>"


def test_the_template_and_every_end_of_turn_are_given(source, write):
    files = open_gguf(write(metadata={"tokenizer.ggml.eot_token_id": END_OF_TURN})).text_files()
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    assert json.loads(files["tokenizer_config.json"]) == settings
    assert json.loads(files["generation_config.json"])["eos_token_id"] == [END, END_OF_TURN]

    tokens = [*tokenizer_keys(source / "tokenizer.json")["tokenizer.ggml.tokens"][:-1], "<end_of_turn>"]
    files = open_gguf(write(metadata={"tokenizer.ggml.tokens": tokens})).text_files()
    assert json.loads(files["generation_config.json"])["eos_token_id"] == [END, END_OF_TURN]


def test_the_files_sampling_settings_get_transformers_names(write):
    given = {"temp": 0.6, "top_k": 1, "top_p": 0.95, "min_p": [0.1], "penalty_repeat": 1.1, "mirostat": 2}
    files = open_gguf(write(metadata={f"general.sampling.{k}": v for k, v in given.items()})).text_files()
    settings = {k: v for k, v in json.loads(files["generation_config.json"]).items() if "token" not in k}
    assert settings == {"temperature": 0.6, "top_k": 1, "top_p": 0.95, "repetition_penalty": 1.1}


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("pre", "viking", "'viking' is not a known pre-tokenizer"),
        ("pre", None, "has no tokenizer.ggml.pre"),
        ("model", "bert", "'bert' is not implemented"),
        ("merges", ["a b"], "the merge 'a b', but not its tokens"),
        ("token_type", [1] * 259, "has no tokenizer.ggml.merges"),
        ("token_type", [1], "a list of 259 numbers"),
        ("tokens", ["a"] * 260, "doesn't fit an embedding of 259 rows"),
    ],
)
def test_a_tokenizer_that_cant_be_rebuilt_is_refused_by_name(write, key, value, message):
    model = open_gguf(write(metadata={f"tokenizer.ggml.{key}": value}))
    with pytest.raises(ModelError, match=message):
        model.text_files()
