import json
import shutil

import pytest
import torch
from sentence_transformers.base.modules import Dense, Normalize
from sentence_transformers.sentence_transformer.modules import Pooling

from cluster.models.folder import Folder
from cluster.text.language import Language
from cluster.text.sentences import SentenceReader
from engines.backends.devices import open_backend
from engines.errors import ModelError
from engines.interface import shard_parts
from engines.precision import Precision
from engines.select import open_model
from engines.sentence.config import FAMILIES
from engines.sentence.recipe import read_recipe
from tests.support.sentences import edit_json, minilm_folder, reference_vectors, tiny_encoder, with_modules
from tests.support.shards import Ring, convert_whole, load_shard, span

TEXTS = ["Why does THIS loop never end?", "", "a <pad> b", "Café 反转 🦙", "so long, and " * 600]


def vectors(folder, texts=TEXTS, precision=Precision.F32, kernels="auto"):
    """All in one batch."""
    files = Folder(folder)
    opened = open_model("model", files)
    engine = opened.engine
    reader = SentenceReader(Language.open("model", opened, ""), read_recipe(files))
    prompts = [reader.tokens(text, engine.max_context, True, "it") for text in texts]
    backend = open_backend("cpu", 1, kernels)
    shard = load_shard(
        engine,
        range(engine.layers),
        lambda part: convert_whole(engine, part, precision),
        precision,
        1,
        backend,
    )
    spans = [span(0, len(prompt), wanted=1) for prompt in prompts]
    return Ring([shard]).run([token for prompt in prompts for token in prompt], *spans)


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
        ("config.json", {"model_type": "qwen3"}, "type 'qwen3' are not implemented"),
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


def test_a_reranker_is_not_taken_for_a_sentence_model(folder):
    (folder / "modules.json").unlink()
    edit_json(folder / "config.json", architectures=["BertForSequenceClassification"])
    with pytest.raises(ModelError, match="BertForSequenceClassification"):
        open_model("model", Folder(folder))
