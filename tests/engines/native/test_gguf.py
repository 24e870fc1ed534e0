"""GGUF files on the native engine, against transformers on the same values."""

import itertools
import random

import numpy as np
import pytest
import torch

from engines.backends.devices import open_backend
from engines.errors import ModelError
from engines.interface import shard_parts
from engines.precision import AS_STORED, FIRST_TYPES, GgufType, Precision, storage_precision
from engines.select import open_model
from tests.support.families import FAMILIES, family_model
from tests.support.ggml_rows import write_random_gguf
from tests.support.gguf_layouts import has_own_writer, write_family_gguf
from tests.support.ggufs import open_gguf, reference_of, write_gguf
from tests.support.models import VOCAB, reference, tiny_llama
from tests.support.shards import Folder, Ring, convert_whole, load_shard

TOKENS = random.Random(0).choices(range(VOCAB), k=100)
# A GGUF has no way to say what these do.
INEXPRESSIBLE = (
    "llama dynamic",
    "qwen3_moe mixed",
    "ministral",
    "gpt_oss clamped",
    "deepseek_v3 halves",
    "gemma4_unified",
)
NO_WINDOW = {"qwen2", "qwen3", "smollm3"}


def run(path, precision=AS_STORED):
    return our_logits(path, precision), reference_of(open_gguf(path))(torch.tensor([TOKENS])).logits[0]


def our_logits(path, precision):
    engine = open_model("model", Folder(path.parent)).engine
    ring = Ring(
        load_shard(
            engine,
            layers,
            lambda part: convert_whole(engine, part, precision),
            precision,
            8,
            open_backend("cpu", 1),
        )
        for layers in (range(1), range(1, engine.layers))
    )
    return ring.logits(TOKENS, 40)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "gguf").mkdir()
    return tmp_path / "gguf/model.gguf"


@pytest.mark.parametrize(
    "family", [name for name in FAMILIES if name not in INEXPRESSIBLE and not has_own_writer(name)]
)
def test_each_family(tmp_path, path, family):
    changes = {"use_sliding_window": False, "sliding_window": None} if family in NO_WINDOW else {}
    ours, theirs = run(write_gguf(family_model(tmp_path / "model", family, **changes), path), Precision.F32)
    torch.testing.assert_close(ours, theirs, atol=3e-4, rtol=0)


def test_ministral_3_gives_the_logits_of_the_model_that_was_converted(tmp_path, path):
    folder = family_model(tmp_path / "model", "ministral3")
    expected = reference(folder)(torch.tensor([TOKENS])).logits[0]
    ours = our_logits(write_gguf(folder, path, "F32"), Precision.F32)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "family", [name for name in FAMILIES if name not in INEXPRESSIBLE and has_own_writer(name)]
)
def test_a_family_whose_tensors_the_converter_rearranges(tmp_path, path, family):
    folder = family_model(tmp_path / "model", family)
    expected = reference(folder)(torch.tensor([TOKENS])).logits[0]
    ours = our_logits(write_family_gguf(folder, path), Precision.F32)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)
    assert not open_model("model", Folder(path.parent)).engine.capabilities.replaces_transformers
    errors = (our_logits(write_family_gguf(folder, path, "Q8_0"), AS_STORED) - expected).norm(dim=1)
    # Rounding sends a few tokens to other experts.
    assert errors.median() < 0.15 * expected.norm(dim=1).median()


@pytest.mark.parametrize(
    ("family", "key"),
    [
        ("gpt_oss", "gpt-oss.rope.scaling.type"),
        ("gpt_oss", "gpt-oss.rope.freq_base"),
        ("gemma4", "gemma4.rope.freq_base"),
        ("gemma4", "gemma4.rope.freq_base_swa"),
        ("glm4_moe", "glm4moe.rope.dimension_count"),
        ("qwen3_5", "qwen35.rope.dimension_count"),
        ("qwen3_next", "qwen3next.ssm.group_count"),
        ("deepseek_v3", "deepseek2.rope.scaling.yarn_log_multiplier"),
        ("gpt_oss", "gpt-oss.attention.sliding_window"),
    ],
)
def test_a_missing_key_is_never_guessed(tmp_path, path, family, key):
    write_family_gguf(family_model(tmp_path / "model", family), path, metadata={key: None})
    with pytest.raises(ModelError, match=f"has no {key}"):
        open_gguf(path)


@pytest.mark.parametrize("types", ["F32", "Q8_0"])
def test_an_older_deepseek_file_with_one_matrix_for_keys_and_values(tmp_path, path, types):
    folder = family_model(tmp_path / "model", "deepseek_v3")
    model = reference(folder)
    tensors = {f"blk.{index}.attn_{kind}_b.weight": None for index in range(4) for kind in "kv"}
    for index, layer in enumerate(model.model.layers):
        tensors[f"blk.{index}.attn_kv_b.weight"] = layer.self_attn.kv_b_proj.weight.numpy()
    lengths = {"key_length": 40, "value_length": 24, "key_length_mla": None, "value_length_mla": None}
    keys = {f"deepseek2.attention.{key}": value for key, value in lengths.items()}
    write_family_gguf(folder, path, lambda name: types if "kv_b" in name else "F32", keys, tensors)
    precision = Precision.F32 if types == "F32" else AS_STORED
    errors = (our_logits(path, precision) - model(torch.tensor([TOKENS])).logits[0]).abs()
    assert errors.max() < 1e-4 if types == "F32" else errors.median() < 0.02


def test_blocks_that_predict_further_tokens_are_left_unread(tmp_path, path):
    folder = family_model(tmp_path / "model", "glm4_moe")
    expected = our_logits(write_family_gguf(folder, path), Precision.F32)
    keys = {"glm4moe.block_count": 5, "glm4moe.nextn_predict_layers": 1}
    write_family_gguf(
        folder, path, metadata=keys, tensors={"blk.4.nextn.enorm.weight": torch.ones(64).numpy()}
    )
    assert torch.equal(our_logits(path, Precision.F32), expected)


def test_qwen3_5_as_other_versions_of_the_converter_write_it(tmp_path, path):
    folder = family_model(tmp_path / "model", "qwen3_5_moe")
    expected = our_logits(write_family_gguf(folder, path, "Q8_0"), AS_STORED)
    joins = {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
        "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    }

    def edit(weights):
        for layer, (joined, apart) in itertools.product(range(3), joins.items()):
            pieces = [weights.pop(f"blk.{layer}.{name}.weight") for name in apart]
            weights[f"blk.{layer}.{joined}.weight"] = np.concatenate(pieces, axis=-2)
        gate = "blk.0.ffn_gate_inp_shexp.weight"
        return weights | {gate: weights[gate][0], "blk.4.nextn.enorm.weight": np.ones(64, np.float32)}

    keys = {"block_count": 5, "nextn_predict_layers": 1, "attention.recurrent_layers": None}
    write_family_gguf(folder, path, "Q8_0", {f"qwen35moe.{key}": keys[key] for key in keys}, edit=edit)
    assert torch.equal(our_logits(path, AS_STORED), expected)


def test_an_older_qwen3_next_file_with_its_projection_by_head(tmp_path, path):
    folder = family_model(tmp_path / "model", "qwen3_next")
    model = reference(folder)
    tensors = {f"blk.{index}.attn_{name}.weight": None for index in range(3) for name in ("qkv", "gate")}
    for index, layer in enumerate(model.model.layers[:3]):
        tensors[f"blk.{index}.ssm_in.weight"] = layer.linear_attn.in_proj_qkvz.weight.numpy()
    ours = our_logits(write_family_gguf(folder, path, tensors=tensors), Precision.F32)
    torch.testing.assert_close(ours, model(torch.tensor([TOKENS])).logits[0], atol=1e-4, rtol=0)


def test_gemma_4_needs_its_rope_tensor_and_may_have_unused_keys(tmp_path, path):
    folder = family_model(tmp_path / "model", "gemma4")
    entries = open_gguf(write_family_gguf(folder, path)).entries
    unused = {"blk.5.attn_k.weight": torch.ones(64, 64).numpy()}
    assert open_gguf(write_family_gguf(folder, path, tensors=unused)).entries.keys() == entries.keys()
    with pytest.raises(ModelError, match="needs the tensor rope_freqs"):
        open_gguf(write_family_gguf(folder, path, tensors={"rope_freqs.weight": None}))


def test_deepseek_v2s_softmax_routing_is_refused(tmp_path, path):
    folder = family_model(tmp_path / "model", "deepseek_v3")
    with pytest.raises(ModelError, match="expert_gating_func = 1 is not implemented"):
        open_gguf(write_family_gguf(folder, path, metadata={"deepseek2.expert_gating_func": 1}))


def test_a_mixture_of_types_within_one_fused_matrix(tiny, path):
    kinds = {"attn_q": "Q4_0", "attn_k": "Q4_0", "attn_v": "Q8_0", "ffn_gate": "F16", "ffn_up": "BF16"}
    write_gguf(tiny, path, lambda name: next((kind for part, kind in kinds.items() if part in name), "Q8_0"))
    ours, theirs = run(path)
    assert (ours - theirs).norm() < 0.05 * theirs.norm()


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A mixture of experts whose rows are whole super-groups."""
    shape = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 64}
    return family_model(tmp_path_factory.mktemp("wide"), "mixtral", num_hidden_layers=2, **shape)


@pytest.mark.parametrize("kind", GgufType)
def test_a_type_is_planned_and_stored_within_a_tenth_of_the_file(wide, path, caplog, kind):
    write_random_gguf(wide, path, lambda name: kind)
    opened = open_model("model", Folder(path.parent))
    precision = storage_precision(opened.kept_as[-1])
    footprint = opened.engine.footprint(precision, 16, "core")
    planned = footprint.head + sum(layer.weights for layer in footprint.layers)
    assert planned == pytest.approx(path.stat().st_size, rel=0.1)
    parts = [convert_whole(opened.engine, part, precision) for part in shard_parts(range(2))]
    assert sum(tensor.nbytes for part in parts for tensor in part.values()) == planned
    assert not caplog.records


@pytest.mark.parametrize("precision", [AS_STORED, FIRST_TYPES])
def test_a_file_that_mixes_all_the_types(tmp_path, path, caplog, precision):
    shape = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
    kinds = itertools.cycle([*GgufType, "TQ2_0"])
    write_random_gguf(tiny_llama(tmp_path / "model", **shape), path, lambda name: next(kinds))
    ours, theirs = run(path, precision)
    assert (ours - theirs).norm() < 0.05 * theirs.norm()
    assert "of type TQ2_0, which have no kernel" in caplog.text


def test_a_scale_that_is_no_number_is_refused(wide, path):
    write_random_gguf(wide, path, lambda name: "Q5_0")
    entry = open_gguf(path).entries["model.embed_tokens.weight"]
    with path.open("r+b") as file:
        file.seek(entry.offset)
        file.write(b"\xff\xff")
    with pytest.raises(
        ModelError, match=r"embed_tokens\.weight holds values that are not finite: model\.gguf"
    ):
        run(path)
