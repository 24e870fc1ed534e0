"""gpt-oss as it is published, with its experts in MXFP4, against transformers' decoding of them."""

import random

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from engines.errors import ModelError
from engines.formats.matrix import Matrix
from engines.precision import GgufType, Precision
from tests.support.families import family_model
from tests.support.models import VOCAB, edit_config, reference
from tests.support.shards import Model, core_backend, oracle_backend

TOKENS = random.Random(0).choices(range(VOCAB), k=60)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """The folder, its tensors as transformers decodes them, and their logits."""
    folder = family_model(tmp_path_factory.mktemp("model"), "gpt_oss")
    file = folder / "model.safetensors"
    decoded = {name: tensor.clone() for name, tensor in load_file(file).items()}
    packed = dict(decoded)
    for name in [name for name in decoded if name.endswith("_proj")]:
        experts, inputs, outputs = packed.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        decoded[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()
    save_file(decoded, file)
    logits = reference(folder)(torch.tensor([TOKENS])).logits[0].detach()
    save_file(packed, file)
    edit_config(folder, lambda config: config.update(quantization_config={"quant_method": "mxfp4"}))
    return folder, decoded, logits


@pytest.mark.parametrize("open_backend", [core_backend, oracle_backend])
def test_f32_gives_transformers_logits_and_the_default_is_close(published, open_backend):
    folder, _, expected = published
    exact = Model(folder, Precision.F32)
    torch.testing.assert_close(exact.ring(open_backend()).logits(TOKENS), expected, atol=1e-4, rtol=0)
    assert exact.engine.own_precision is Precision.Q8
    logits = Model(folder, Precision.Q8).ring(open_backend(), cuts=[2]).logits(TOKENS)
    assert ((logits - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.05


@pytest.mark.parametrize("precision", [Precision.Q8, Precision.Q4])
def test_the_experts_keep_their_values_and_their_size(published, precision):
    folder, decoded, _ = published
    model = Model(folder, precision)
    part = model.part("layer-1")
    gate_up = decoded["model.layers.1.mlp.experts.gate_up_proj"].mT
    stacks = {
        "gate_up.0": torch.cat([gate_up[:, ::2], gate_up[:, 1::2]], dim=1),
        "down.0": decoded["model.layers.1.mlp.experts.down_proj"].mT,
    }
    for name, expected in stacks.items():
        rows = expected.flatten(0, 1)
        held = Matrix(GgufType.MXFP4, *rows.shape, part[name])
        assert torch.equal(held.rows(torch.arange(len(rows))), rows)
    planned = model.engine.footprint(precision, 128, "core").layers[1]
    assert planned.experts == sum(stack.numel() for stack in stacks.values()) * 4.25 / 8
    assert planned.weights == sum(tensor.nbytes for tensor in part.values())


def test_an_exponent_that_stands_for_nan_is_refused(published, tmp_path):
    folder, _, _ = published
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["model.layers.0.mlp.experts.down_proj_scales"][1, 2, 0] = 255
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text((folder / "config.json").read_text())
    with pytest.raises(ModelError, match="down_proj_blocks holds values that are not finite"):
        Model(tmp_path, Precision.Q8).part("layer-0")
