"""The embedded tokenizers of gpt-oss, GLM, DeepSeek V3, Qwen3.5 and Gemma 4."""

import json

import numpy as np
import pytest
from gguf import TokenType
from tokenizers import Tokenizer

from engines.formats.gguf.families import FAMILIES
from engines.formats.gguf.metadata import LENGTH, Metadata, Strings
from engines.formats.gguf.text_files import text_files


def strings(texts):
    return Strings(len(texts), b"".join(LENGTH.pack(len(text.encode())) + text.encode() for text in texts))


def files_of(architecture, normal, control=(), **keys):
    types = [TokenType.NORMAL] * len(normal) + [TokenType.CONTROL] * len(control)
    keys |= {"tokens": strings([*normal, *control]), "token_type": np.array(types)}
    metadata = Metadata({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    return text_files(metadata, FAMILIES[architecture], len(types))


def test_gpt_oss_does_not_stop_at_the_end_of_a_message():
    files = files_of("gpt-oss", ["a"], ["<|end|>", "<|return|>", "<|call|>"], model="gpt2", pre="gpt-4o")
    assert json.loads(files["generation_config.json"])["eos_token_id"] == [2, 3]


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("glm4", ["it", "'s", " ", "123", "45", "ab\u4e2d\u6587", ".x", "!\n"]),
        ("qwen2", ["it", "'s", " ", "1", "2", " \u0915", "\u093f\u0924", "\u093e\u092c", "!\n"]),
        ("qwen35", ["it", "'s", " ", "1", "2", " \u0915\u093f\u0924\u093e\u092c", "!\n"]),
        ("deepseek-v3", ["it", "'s", " ", "123", "45", "ab", "\u4e2d\u6587", ".x", "!\n"]),
    ],
)
def test_text_is_split_into_words(pre, words):
    tokenizer = Tokenizer.from_buffer(files_of("deepseek2", ["a"], model="gpt2", pre=pre)["tokenizer.json"])
    text = "".join(words)
    assert [text[start:end] for _, (start, end) in tokenizer.pre_tokenizer.pre_tokenize_str(text)] == words


def test_gemma_4_follows_its_listed_merges_and_stops_at_the_end_of_a_turn():
    normal = ["a", "b", "\u2581", "\u2581a", "ab"]
    merges = strings(["a b", "\u2581 a"])
    files = files_of("gemma4", normal, ["<turn|>"], model="gemma4", merges=merges, add_space_prefix=False)
    assert Tokenizer.from_buffer(files["tokenizer.json"]).encode("a ab a").ids == [0, 2, 4, 3]
    assert json.loads(files["generation_config.json"])["eos_token_id"] == [5]
