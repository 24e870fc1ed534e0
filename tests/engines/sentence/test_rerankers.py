"""Tiny random rerankers of every kind, against sentence-transformers' CrossEncoder."""

import shutil

import pytest
import torch
from sentence_transformers import CrossEncoder
from sentence_transformers.base.modules import Dense, Transformer
from sentence_transformers.sentence_transformer.modules import LayerNorm, Pooling

from cluster.models.folder import Folder
from cluster.text.language import Language
from cluster.text.pairs import PairReader, Pairs
from engines.errors import ModelError
from engines.interface import shard_parts
from engines.precision import Precision
from engines.select import open_model
from engines.sentence.families import FAMILIES
from engines.sentence.recipe import read_recipe
from tests.engines.sentence.support import results
from tests.support.sentences import (
    PAIR_TEMPLATE,
    edit_json,
    reference_scores,
    tiny_classifier,
    tiny_decoder_reranker,
    tiny_encoder,
)
from tests.support.shards import convert_whole

QUERY = "Is </s> a tag?"
DOCUMENTS = ["It closes one.", "?", "Café 反转 🦙", "ends in <pad>", "so long, and " * 100]
LENGTH = 61


def scores(folder, instruction=None, **options):
    files = Folder(folder)
    opened = open_model("model", files)
    assert opened.engine.name == "reranker"
    reader = PairReader(Language.open("model", opened, ""), read_recipe(files))
    prompts = reader.tokens(Pairs(QUERY, DOCUMENTS, instruction), opened.engine.max_context)
    return results(opened.engine, prompts, **options)[:, 0]


def assert_like_reference(folder, instruction=None, **options):
    expected = reference_scores(folder, QUERY, DOCUMENTS, prompt=instruction)
    assert expected.std() > 1e-3
    torch.testing.assert_close(scores(folder, instruction, **options), expected, atol=1e-5, rtol=1e-4)


@pytest.fixture(scope="module")
def yes_or_no(tmp_path_factory):
    return tiny_decoder_reranker(tmp_path_factory.mktemp("rerankers") / "model", max_length=LENGTH)


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_encoders_classifier(tmp_path, kind):
    assert_like_reference(tiny_classifier(tmp_path, kind, max_length=LENGTH))


def test_modernberts_classifier_may_read_the_mean(tmp_path):
    settings = {"classifier_pooling": "mean", "classifier_bias": True, "classifier_activation": "silu"}
    assert_like_reference(tiny_classifier(tmp_path, "modernbert", max_length=LENGTH, **settings))


def test_the_activation_is_found_wherever_it_was_saved(tmp_path):
    folder = tiny_classifier(tmp_path / "bare", max_length=LENGTH)
    edit_json(folder / "config.json", sbert_ce_default_activation_function="torch.nn.modules.linear.Identity")
    assert_like_reference(folder, instruction="Query: ")
    edit_json(folder / "config.json", sentence_transformers={"activation_fn": "torch.nn.Tanh"})
    assert_like_reference(folder)
    CrossEncoder(str(folder), activation_fn=torch.nn.Sigmoid()).save(
        str(tmp_path / "saved"), create_model_card=False
    )
    assert_like_reference(tmp_path / "saved")


def test_a_score_from_pooling_and_dense_modules(tmp_path):
    encoder = Transformer(str(tiny_encoder(tmp_path / "bare", "modernbert", max_length=LENGTH)))
    last = Dense(20, 1, activation_function=None, module_output_name="scores")
    model = CrossEncoder(modules=[encoder, Pooling(48, "cls"), Dense(48, 20), LayerNorm(20), last])
    model.save(str(tmp_path / "saved"), create_model_card=False)
    assert_like_reference(tmp_path / "saved")


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_a_decoders_yes_or_no_from_two_shards(yes_or_no, kernels):
    assert_like_reference(yes_or_no, kernels=kernels, cuts=[1])


def test_an_instruction_replaces_the_default_prompt(yes_or_no):
    assert_like_reference(yes_or_no, instruction="Same tongue?")


def test_a_decoder_with_tied_weights_and_no_token_for_no(tmp_path):
    assert_like_reference(
        tiny_decoder_reranker(tmp_path / "model", tokens=(0,), max_length=LENGTH, tie_word_embeddings=True)
    )


@pytest.mark.parametrize("template", [None, PAIR_TEMPLATE, PAIR_TEMPLATE.replace("</s>Say:", "")])
def test_a_decoders_classifier_reads_its_last_token_but_padding(tmp_path, template):
    assert_like_reference(tiny_classifier(tmp_path, "qwen3", max_length=LENGTH, template=template), cuts=[1])


@pytest.mark.parametrize("kind", ["modernbert", "qwen3"])
def test_the_footprint_is_the_size_of_the_parts(tmp_path, kind):
    engine = open_model("model", Folder(tiny_classifier(tmp_path, kind))).engine
    size = engine.footprint(Precision.Q8, 128, "core")
    parts = [convert_whole(engine, part, Precision.Q8) for part in shard_parts(range(2))]
    expected = [size.head, *(layer.weights for layer in size.layers)]
    assert [sum(tensor.nbytes for tensor in part.values()) for part in parts] == expected


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("1_LogitScore/config.json", {"true_token_id": 104}, "outside the vocabulary of 104"),
        ("1_LogitScore/config.json", {"false_token_id": "no"}, "false_token_id must be a number"),
        ("config_sentence_transformers.json", {"activation_fn": "own.Squash"}, "'own.Squash'"),
        (
            "config_sentence_transformers.json",
            {"model_type": "SentenceTransformer"},
            "lists Transformer, LogitS",
        ),
        ("config.json", {"is_causal": False}, "is_causal = False"),
        ("config.json", {"auto_map": {"AutoModel": "own.Qwen"}}, "needs its own code"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(yes_or_no, tmp_path, name, changes, words):
    folder = shutil.copytree(yes_or_no, tmp_path / "copy")
    edit_json(folder / name, **changes)
    with pytest.raises(ModelError, match=words):
        open_model("model", Folder(folder))
