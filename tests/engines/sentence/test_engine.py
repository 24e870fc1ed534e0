import json
import shutil

import pytest
import torch
from sentence_transformers.base.modules import Dense, Normalize
from sentence_transformers.sentence_transformer.modules import LayerNorm, Pooling

from cluster.models.folder import Folder
from cluster.text.language import Language
from cluster.text.sentences import SentenceReader
from engines.errors import ModelError
from engines.interface import shard_parts
from engines.precision import Precision
from engines.select import open_model
from engines.sentence.families import FAMILIES
from engines.sentence.recipe import read_recipe
from tests.engines.sentence.support import results
from tests.support.sentences import (
    edit_json,
    minilm_folder,
    reference_vectors,
    tiny_decoder_embedder,
    tiny_encoder,
    with_modules,
)
from tests.support.shards import convert_whole

TEXTS = ["Why does THIS loop never end?", "", "a <pad> b", "Café 反转 🦙", "so long, and " * 600]


def vectors(folder, texts=TEXTS, prompt_name="", **options):
    files = Folder(folder)
    opened = open_model("model", files)
    reader = SentenceReader(Language.open("model", opened, ""), read_recipe(files))
    prompt = reader.prompt(prompt_name)
    prompts = [reader.tokens(text, opened.engine.max_context, True, "it", prompt) for text in texts]
    return results(opened.engine, prompts, **options)


def assert_like_reference(folder, **options):
    torch.testing.assert_close(
        vectors(folder, **options), reference_vectors(folder, TEXTS), atol=1e-4, rtol=1e-4
    )


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    encoder = tiny_encoder(tmp_path_factory.mktemp("sentence") / "tiny", max_length=40)
    steps = Dense(96, 40), Normalize(), Dense(40, 7, bias=False, activation_function=None)
    return with_modules(encoder, Pooling(48, ("max", "cls")), *steps)


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_family_gives_sentence_transformers_vectors(tmp_path, kind):
    assert_like_reference(tiny_encoder(tmp_path, kind, max_length=600, max_position_embeddings=602))


@pytest.mark.parametrize("spelling", ["as saved", "as published"])
def test_modernberts_biases_window_and_thetas_are_read(tmp_path, spelling):
    published = {"global_attn_every_n_layers": 2, "global_rope_theta": 500.0, "local_rope_theta": 30.0}
    biases = {"norm_bias": True, "mlp_bias": True, "attention_bias": True}
    folder = tiny_encoder(
        tmp_path, "modernbert", 700, num_hidden_layers=3, local_attention=6, **biases, **published
    )
    if spelling == "as published":
        edit_json(folder / "config.json", layer_types=None, rope_parameters=None, **published)
    assert_like_reference(folder)


def test_nomics_own_config_gives_the_same_vectors_up_to_its_trained_length(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 70.0}
    folder = tiny_encoder(tmp_path, "nomic_bert", max_length=90, rope_parameters=rope)
    expected = reference_vectors(folder, TEXTS)
    own = {
        "model_type": "nomic_bert",
        "auto_map": {"AutoModel": "modeling_hf_nomic_bert.NomicBertModel"},
        "vocab_size": 104,
        "n_embd": 48,
        "n_head": 4,
        "n_inner": 80,
        "n_layer": 2,
        "n_positions": 8192,
        "max_trained_positions": 90,
        "activation_function": "swiglu",
        "rotary_emb_base": 70,
        "rotary_emb_fraction": 1.0,
    }
    (folder / "config.json").write_text(json.dumps(own))
    edit_json(folder / "tokenizer_config.json", model_max_length=8192)
    torch.testing.assert_close(vectors(folder), expected, atol=1e-4, rtol=1e-4)
    edit_json(folder / "config.json", moe_every_n_layers=2)
    with pytest.raises(ModelError, match="moe_every_n_layers = 2"):
        open_model("model", Folder(folder))


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_a_decoder_gives_its_last_tokens_vector_from_two_shards(tmp_path, kernels):
    folder = tiny_decoder_embedder(tmp_path / "model", max_length=70)
    assert_like_reference(folder, kernels=kernels, cuts=[1])
    expected = reference_vectors(folder, TEXTS, prompt_name="query")
    torch.testing.assert_close(vectors(folder, prompt_name="query"), expected, atol=1e-4, rtol=1e-4)
    assert (vectors(folder, precision=Precision.Q8) * vectors(folder)).sum(dim=1).min() > 0.99


def test_a_decoder_takes_the_modules_that_an_encoder_does_but_only_one_pooling(tmp_path):
    bare = tiny_encoder(tmp_path / "bare", "qwen3", max_length=70)
    folder = with_modules(bare, Pooling(48, "lasttoken"), Dense(48, 20), LayerNorm(20))
    assert_like_reference(folder)
    edit_json(folder / "1_Pooling/config.json", pooling_mode="mean")
    with pytest.raises(ModelError, match="pools by mean, but only lasttoken"):
        open_model("model", Folder(folder))


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_dense_and_normalize_modules_follow_the_pooling(saved, kernels):
    assert_like_reference(saved, kernels=kernels)


def test_every_pooling_is_joined_in_the_order_of_the_older_flags(folder):
    flags = [
        "lasttoken",
        "weightedmean_tokens",
        "mean_sqrt_len_tokens",
        "mean_tokens",
        "max_tokens",
        "cls_token",
    ]
    settings = {"word_embedding_dimension": 48} | {f"pooling_mode_{flag}": True for flag in flags}
    (folder / "1_Pooling/config.json").write_text(json.dumps(settings))
    (folder / "modules.json").write_text(json.dumps(json.loads((folder / "modules.json").read_text())[:2]))
    assert_like_reference(folder)


def test_the_length_the_case_and_the_default_prompt_are_the_models(folder):
    edit_json(folder / "sentence_bert_config.json", max_seq_length=24, do_lower_case=True)
    edit_json(folder / "config_sentence_transformers.json", prompts={"q": "Query: "}, default_prompt_name="q")
    assert open_model("model", Folder(folder)).engine.max_context == 24
    assert_like_reference(folder)


def test_positions_that_start_after_the_padding_shorten_the_context(tmp_path):
    folder = tiny_encoder(tmp_path, "xlm-roberta", max_length=int(1e30), max_position_embeddings=34)
    assert open_model("model", Folder(folder)).engine.max_context == 32
    assert vectors(folder).isfinite().all()


def test_minilm_is_exact_at_f32_and_close_when_smaller():
    expected = reference_vectors(minilm_folder(), TEXTS)
    torch.testing.assert_close(vectors(minilm_folder()), expected, atol=1e-5, rtol=0)
    for precision, least in {Precision.BF16: 0.9999, Precision.Q8: 0.998, Precision.Q4: 0.85}.items():
        cosines = (vectors(minilm_folder(), precision=precision) * expected).sum(dim=1)
        assert cosines.min() > least


@pytest.mark.parametrize("precision", Precision)
def test_the_footprint_is_the_size_of_the_parts(saved, precision):
    engine = open_model("model", Folder(saved)).engine
    size = engine.footprint(precision, 128, "core")
    parts = [convert_whole(engine, part, precision) for part in shard_parts(range(2))]
    assert [sum(t.nbytes for t in part.values()) for part in parts] == [
        size.head,
        *(layer.weights for layer in size.layers),
    ]


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("config.json", {"model_type": "deberta-v2"}, "encoder of type bert, .* of type 'deberta-v2'"),
        ("config.json", {"position_embedding_type": "alibi"}, "position_embedding_type = 'alibi'"),
        ("config.json", {"hidden_act": "mish"}, "hidden_act = 'mish'"),
        ("config.json", {"auto_map": {"AutoModel": "own.Bert"}}, "needs its own code"),
        ("config.json", {"num_attention_heads": 5}, "5 heads"),
        ("config.json", {"num_hidden_layers": 3}, "no tensor encoder.layer.2"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "'SparseEncoder'"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "'x' is not among"),
        ("sentence_bert_config.json", {"max_seq_length": "long"}, "max_seq_length must be a number"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode = 'median'"),
        ("2_Dense/config.json", {"activation_function": "own.Tanh"}, "'own.Tanh'"),
        ("2_Dense/config.json", {"use_residual": True}, "use_residual"),
        ("2_Dense/config.json", {"out_features": 41}, "linear.weight has shape"),
        ("1_Pooling/config.json", None, "1_Pooling/config.json is missing"),
        ("2_Dense/model.safetensors", None, "no 2_Dense/model.safetensors"),
        ("modules.json", '[{"type": "sentence_transformers.models.LSTM", "path": ""}]', "lists LSTM"),
        ("modules.json", "[1]", "must be a JSON list"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(folder, name, changes, words):
    if isinstance(changes, dict):
        edit_json(folder / name, **changes)
    elif changes:
        (folder / name).write_text(changes)
    else:
        (folder / name).unlink()
    with pytest.raises(ModelError, match=words):
        open_model("model", Folder(folder))


def test_a_classifier_of_two_labels_is_not_taken_for_a_sentence_model(folder):
    (folder / "modules.json").unlink()
    edit_json(folder / "config.json", architectures=["BertForSequenceClassification"])
    with pytest.raises(ModelError, match=r"BertForSequenceClassification.* with 2 labels"):
        open_model("model", Folder(folder))
