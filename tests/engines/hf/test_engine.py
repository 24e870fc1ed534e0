"""Weights, loading, slots and refusals."""

import gc
import shutil
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from engines.backends.quantize import to_blocks
from engines.backends.torch.backend import TorchBackend
from engines.backends.torch.device_ops import DeviceOps
from engines.batch import Batch
from engines.conversion import convert
from engines.errors import ModelError
from engines.formats.matrix import Matrix, blocks_shape
from engines.hf import runners
from engines.hf.stand_ins import StoredWeight
from engines.interface import HEAD_PART, layer_part, shard_parts
from engines.precision import Precision
from tests.engines.hf.support import (
    BACKEND,
    VOCAB,
    HfModel,
    pages_of,
    random_tokens,
    reference,
)
from tests.support.shards import Ring, convert_whole, load_shard, oracle_backend, span

MAIN = ["gpt2", "qwen3_5_text", "gpt_oss"]
CPU = torch.device("cpu")
TOKENS = random_tokens(24)


def expected_logits(folder):
    return reference(folder)(torch.tensor([TOKENS])).logits[0]


def typical_error(ring, expected):
    return ((ring.logits(TOKENS, chunk=7) - expected).norm(dim=1) / expected.norm(dim=1)).median()


def edited(folder, target, edit):
    shutil.copytree(folder, target)
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, target / "model.safetensors")
    return target


@pytest.mark.parametrize("family", MAIN)
def test_q8_stays_near_across_the_core_and_a_gpus_operations(saved, family):
    expected = expected_logits(saved(family))
    ring = HfModel(saved(family), Precision.Q8).ring(BACKEND, TorchBackend(DeviceOps(CPU)), cuts=(1, 3))
    assert 0 < typical_error(ring, expected) < 0.1


@pytest.mark.parametrize("precision", [Precision.BF16, Precision.Q4])
@pytest.mark.parametrize("family", MAIN)
def test_lower_precisions_give_transformers_logits_for_the_rounded_weights(saved, family, precision):
    model = HfModel(saved(family), precision)
    original = reference(saved(family))
    for part in shard_parts(range(4)):
        for name in [name for name, stored in model.part(part).items() if stored.dtype == torch.uint8]:
            weight = original.get_parameter(name)
            form = Precision.Q8 if part == HEAD_PART and precision is Precision.Q4 else precision
            form = Precision.F32 if "wpe" in name else form
            stack = weight.view(-1, *weight.shape[-2:])
            for values in stack.mT if ".h." in name or ".experts." in name else stack:
                matrix = Matrix(form, *values.shape, to_blocks(form, values))
                values.copy_(matrix.rows(torch.arange(len(values))))
    expected = original(torch.tensor([TOKENS])).logits[0]
    assert typical_error(model.ring(oracle_backend(), cuts=(1, 3)), expected) < 0.005  # KV has 16 bits


def test_q4_keeps_the_vocabulary_at_q8_and_routers_whole(saved):
    model = HfModel(saved("gpt_oss"), Precision.Q4)
    head = model.part(HEAD_PART)
    layer = model.part(layer_part(0))
    assert head["lm_head.weight"].shape == blocks_shape(Precision.Q8, VOCAB, 64)
    assert head["model.embed_tokens.weight"].shape == blocks_shape(Precision.Q8, VOCAB, 64)
    assert layer["model.layers.0.mlp.experts.down_proj"].shape[1:] == blocks_shape(Precision.Q4, 64, 96)
    assert layer["model.layers.0.mlp.router.weight"].dtype == torch.float32


def test_mxfp4_experts_are_decoded_as_transformers_decodes_them(saved, tmp_path):
    generator = torch.Generator().manual_seed(0)
    packed = {}

    def decode(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors[name].shape
            groups = (experts, outputs, inputs // 32)
            blocks = torch.randint(256, (*groups, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(120, 124, groups, generator=generator, dtype=torch.uint8)
            packed[name] = blocks, scales
            tensors[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    def pack(tensors):
        for name, both in packed.items():
            tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = both
            del tensors[name]

    expected = expected_logits(edited(saved("gpt_oss"), tmp_path / "decoded", decode))
    folder = edited(saved("gpt_oss"), tmp_path / "packed", pack)
    model = HfModel(folder, quantization_config={"quant_method": "mxfp4"})
    assert len(packed) == 8
    torch.testing.assert_close(model.ring(BACKEND, cuts=(1, 3)).logits(TOKENS), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", [*MAIN, "mixtral"])
def test_a_part_reads_only_its_own_tensors_in_slices_of_any_size(saved, family, monkeypatch):
    whole = HfModel(saved(family), Precision.Q8).part(layer_part(2))
    monkeypatch.setattr(convert, "READ_WEIGHTS", 100)
    model = HfModel(saved(family), Precision.Q8)
    entries = model.checkpoint.entries
    assert max(offset for _, offset, _ in model.files.reads) < min(e.offset for e in entries.values())
    model.files.reads.clear()
    torch.testing.assert_close(model.part(layer_part(2)), whole, atol=0, rtol=0)
    own = [e for name, e in entries.items() if ".layers.2." in name or ".h.2." in name]
    assert sum(length for _, _, length in model.files.reads) == sum(e.length for e in own)
    assert all(any(0 <= at - e.offset < e.length for e in own) for _, at, _ in model.files.reads)


@pytest.mark.parametrize(("family", "cuts"), [("gpt_oss", (2,)), ("gemma3n_text", ())])
def test_a_long_span_runs_in_pieces_and_only_its_logit_rows_return(saved, family, cuts, monkeypatch):
    monkeypatch.setattr(runners, "SCORE_PAIRS", 5 * len(TOKENS))
    ring = HfModel(saved(family)).ring(BACKEND, cuts=cuts)
    expected = expected_logits(saved(family))
    for logit_rows in 0, 1, 7:
        spans = span(0, 24, pages_of(0), logit_rows), span(0, 3, pages_of(1), 1, slot=1)
        logits = ring.run(TOKENS + TOKENS[:3], *spans)
        torch.testing.assert_close(logits, expected[[*range(24 - logit_rows, 24), 2]], atol=1e-3, rtol=0)


def test_a_slot_loses_its_state_only_when_another_takes_a_page_of_its_sequence(saved):
    ring = HfModel(saved("qwen3_5_text")).ring(BACKEND, cuts=(2,))
    ring.run(TOKENS[::-1], span(0, 24, [0, 1]))
    ring.run(TOKENS[:20], span(0, 20, [2, 3]))
    ring.run(TOKENS, span(0, 24, [0, 1], slot=1))
    logits = ring.run(TOKENS[20:22], span(20, 2, [2, 3]))
    torch.testing.assert_close(logits, expected_logits(saved("qwen3_5_text"))[20:22], atol=1e-3, rtol=0)
    ring.run(TOKENS[:2], span(0, 2, [3], slot=1))
    with pytest.raises(ValueError, match="at position 0, not 22"):
        ring.run(TOKENS[22:], span(22, 2, [2, 4]))


def test_a_dropped_shard_frees_its_weights_without_the_garbage_collector(saved):
    engine = HfModel(saved("gpt_oss")).engine
    tensors = []

    def read(name):
        part = convert_whole(engine, name, Precision.Q8)
        tensors.extend(weakref.ref(tensor.untyped_storage()) for tensor in part.values())
        return part

    gc.disable()
    try:
        shard = load_shard(engine, range(2), read, Precision.Q8, 8, BACKEND)
        shard.logits(shard.forward(TOKENS, Batch((span(0, 24),))))
        del shard
        assert not any(tensor() is not None for tensor in tensors)
    finally:
        gc.enable()


@pytest.mark.parametrize("family", MAIN)
def test_loaded_parts_go_into_shards_with_other_neighbours_and_are_not_loaded_again(
    saved, family, monkeypatch
):
    model = HfModel(saved(family), Precision.Q8)
    engine = model.engine
    backend = TorchBackend(DeviceOps(CPU))  # it copies every matrix that it loads
    expected = model.ring(backend, cuts=(2,)).logits(TOKENS)
    parts = {
        name: engine.load_part(name, model.part(name), Precision.Q8, backend)
        for name in shard_parts(range(4))
    }
    monkeypatch.setattr(backend.tensor_ops, "linear", lambda matrix: pytest.fail("a matrix was loaded again"))

    def ring(*ranges):
        return Ring(
            engine.shard(layers, parts, dict.fromkeys(layers), Precision.Q8, 8, backend) for layers in ranges
        )

    for each in [ring(range(1), range(1, 4)), ring(range(3), range(3, 4)), ring(range(4))]:
        assert torch.equal(each.logits(TOKENS), expected)


def test_a_shard_refuses_inputs_of_the_wrong_kind_or_size(saved):
    head, tail = HfModel(saved("gpt2")).ring(BACKEND, cuts=(2,))
    batch = Batch((span(0, 3),))
    hidden = head.forward(TOKENS[:3], batch)
    assert (hidden.dtype, hidden.rows, hidden.width) == ("f32", 3, 64)
    for shard, inputs, message in [
        (head, hidden, "takes tokens"),
        (head, TOKENS[:2], "expected 3 tokens"),
        (tail, TOKENS[:3], "only the shard with layer 0"),
        (tail, hidden.take([0, 1]), "expected hidden states"),
    ]:
        with pytest.raises(ValueError, match=message):
            shard.forward(inputs, batch)


def test_a_stored_part_that_lacks_a_tensor_is_refused(saved):
    model = HfModel(saved("gpt2"))
    part = model.part(layer_part(1))
    del part["transformer.h.1.ln_1.bias"]
    with pytest.raises(ValueError, match=r"layer-1 has no transformer\.h\.1\.ln_1\.bias"):
        model.engine.load_part(layer_part(1), part, Precision.F32, BACKEND)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_module_that_uses_a_weight_directly_gets_its_values(mode):
    values = torch.randn(40, 50, generator=torch.Generator().manual_seed(0))
    matrix = Matrix(Precision.F32, 40, 50, to_blocks(Precision.F32, values))
    weight = StoredWeight.of(matrix, (50, 40), True, CPU)
    with mode():
        torch.testing.assert_close(values @ weight, values @ values.T)


def test_longrope_is_held_to_the_context_where_its_frequencies_are_fixed(saved):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
    assert (
        HfModel(saved("phi3"), rope_parameters=rope, original_max_position_embeddings=32).engine.max_context
        == 32
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": None}, "no model_type"),
        (
            {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}},
            "never runs a repository's own code",
        ),
        ({"model_type": "vit"}, "not a text generator"),
        ({"architectures": ["GPT2ForSequenceClassification"]}, "not a text generator"),
        ({"is_causal": False}, "not a text generator"),
        ({"model_type": "bart"}, "runs only mt5"),
        ({"model_type": "openai-gpt", "architectures": None}, "not in transformers' cache"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized with gptq"),
        ({"n_layer": 5}, "no tensor transformer.h.4"),
        ({"n_embd": 32}, "has shape"),
        ({"n_head": 7}, "can't build"),
        ({"n_layer": "four"}, "can't read"),
    ],
)
def test_what_cannot_run_is_refused_clearly(saved, settings, message):
    with pytest.raises(ModelError, match=message):
        HfModel(saved("gpt2"), **settings)


def test_a_model_that_keeps_state_in_its_modules_is_refused(saved):
    with pytest.raises(ModelError, match="not in transformers' cache"):
        HfModel(saved("recurrent_gemma"))


def test_settings_that_name_code_are_not_followed(saved):
    settings = {"auto_map": {"AutoModelForCausalLM": "mine.Model"}, "_attn_implementation": "someone/kernel"}
    logits = HfModel(saved("gpt2"), **settings).ring(BACKEND).logits(TOKENS)
    torch.testing.assert_close(logits, expected_logits(saved("gpt2")), atol=1e-3, rtol=0)


def test_damaged_weights_are_refused(saved, tmp_path):
    def damage(tensors):
        tensors["transformer.h.1.mlp.c_fc.weight"][3, 3] = torch.nan

    with pytest.raises(ModelError, match="not finite"):
        HfModel(edited(saved("gpt2"), tmp_path / "damaged", damage)).part(layer_part(1))
