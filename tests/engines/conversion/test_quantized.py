"""Checkpoints in other tools' layouts. Each is packed here from random integers, whose values are known."""

import functools
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from cluster.models.costs import costs_of
from engines.conversion.quantized.checkpoint import QuantizedCheckpoint, quantization_of
from engines.errors import ModelError
from engines.formats.checkpoint import Safetensors
from engines.precision import Precision, storage_precision
from engines.select import open_model
from tests.support.families import family_model
from tests.support.ggml_rows import dequantized
from tests.support.models import tiny_llama
from tests.support.shards import Folder, Ring, convert_whole, core_backend, load_shard

TOKENS = list(range(5, 45))


def words(integers, bits, dtype=torch.int32):
    """Packs each row, the first integer in the lowest bits."""
    each = (integers.numpy()[..., None] >> np.arange(bits) & 1).reshape(len(integers), -1)
    return torch.from_numpy(np.packbits(each, axis=1, bitorder="little")).view(dtype)


def zero_point_matrix(shape, bits, size, symmetric, scattered=False):
    """Returns the values, and the levels, zero points, scales and groups that make them."""
    outputs, inputs = shape
    count = -(-inputs // size)
    levels = torch.randint(1 << bits, shape)
    zeros = (
        torch.full((outputs, count), 1 << bits - 1)
        if symmetric
        else torch.randint(1 << bits, (outputs, count))
    )
    scales = ((1 + torch.rand(outputs, count)) * 0.1 / (1 << bits)).half()
    groups = (torch.randperm(inputs) if scattered else torch.arange(inputs)) // size
    return (levels - zeros[:, groups]) * scales.float()[:, groups], levels, zeros, scales, groups.int()


def awq(shape, size=64):
    values, levels, zeros, scales, _ = zero_point_matrix(shape, 4, size, symmetric=False)
    order = torch.arange(shape[0]).view(-1, 4, 2).transpose(1, 2).flatten()  # the even outputs, then the odd
    return values, {
        "qweight": words(levels[order].T, 4),
        "qzeros": words(zeros[order].T, 4),
        "scales": scales.T,
    }


def gptq(shape, bits=4, size=32, symmetric=True, scattered=False, one_less=True):
    values, levels, zeros, scales, groups = zero_point_matrix(shape, bits, size, symmetric, scattered)
    qzeros = words(zeros.T, bits) - (words(torch.ones_like(zeros.T), bits) if one_less else 0)
    return values, {"qweight": words(levels, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": groups}


def packed(shape, bits=4, symmetric=True, scattered=False):
    values, levels, zeros, scales, groups = zero_point_matrix(shape, bits, 32, symmetric, scattered)
    tensors = {
        "weight_packed": words(levels, bits),
        "weight_scale": scales,
        "weight_shape": torch.tensor(shape),
    }
    if not symmetric:
        tensors["weight_zero_point"] = words(zeros.T, bits).T
    if scattered:
        tensors["weight_g_idx"] = groups
    return values, tensors


def mlx(shape, bits=4, dtype=torch.bfloat16):
    _, levels, _, scales, groups = zero_point_matrix(shape, bits, 32, symmetric=True)
    scales = scales.to(dtype)
    biases = (scales * (0.1 * torch.randn(scales.shape) - 0.5) * (1 << bits)).to(dtype)
    values = levels * scales.float()[:, groups] + biases.float()[:, groups]
    return values, {"weight": words(levels, bits, torch.uint32), "scales": scales, "biases": biases}


def fp8(shape, block, suffix="weight_scale"):
    stored = (50 * torch.randn(shape)).to(torch.float8_e4m3fn)
    height, width = (size or whole for size, whole in zip(block, shape, strict=True))
    scales = (1 + torch.rand(-(-shape[0] // height), -(-shape[1] // width))) / 1000
    values = stored.float() * torch.kron(scales, torch.ones(height, width))[: shape[0], : shape[1]]
    return values, {"weight": stored, suffix: scales if any(block) else scales[0, 0]}


def case(precision, pack, settings, **options):
    return precision, functools.partial(pack, **options), settings


def compressed(layout, **weights):
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"0": {"weights": weights}},
    }


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}
MLX = {"bits": 4, "group_size": 32}
PACKED = functools.partial(
    compressed, "pack-quantized", type="int", strategy="group", group_size=32, num_bits=4
)
CASES = {
    "awq": case("awq", awq, AWQ),
    "awq in groups of 16": case("awq-to-q8", awq, AWQ | {"group_size": 16}, size=16),
    "gptq": case("gptq", gptq, GPTQ),
    "gptq by rows": case("gptq", gptq, GPTQ | {"group_size": -1}, size=1 << 20),
    "gptq 2": case("gptq", gptq, GPTQ | {"bits": 2, "sym": False}, bits=2, symmetric=False),
    "gptq 8": case("gptq", gptq, GPTQ | {"bits": 8}, bits=8),
    "gptq asymmetric": case("gptq", gptq, GPTQ | {"sym": False}, symmetric=False),
    "gptq v2": case("gptq", gptq, GPTQ | {"checkpoint_format": "gptq_v2"}, one_less=False),
    "gptq act order": case("gptq-to-q8", gptq, GPTQ | {"desc_act": True}, scattered=True),
    **{f"mlx {bits}": case("mlx", mlx, MLX | {"bits": bits}, bits=bits) for bits in (2, 3, 4, 5)},
    **{f"mlx {bits}": case("mlx-to-q8", mlx, MLX | {"bits": bits}, bits=bits) for bits in (6, 8)},
    "mlx f32": case("mlx-to-q8", mlx, MLX, dtype=torch.float32),
    "fp8": case("fp8-to-q8", fp8, {"quant_method": "fp8"}, block=(0, 0)),
    "fp8 blocks": case(
        "fp8-to-q8",
        fp8,
        {"quant_method": "fp8", "weight_block_size": [24, 48]},
        block=(24, 48),
        suffix="weight_scale_inv",
    ),
    "fp8 rows": case(
        "compressed-tensors-to-q8", fp8, compressed("float-quantized", type="float"), block=(1, 0)
    ),
    "packed": case("compressed-tensors", packed, PACKED()),
    "packed 8": case("compressed-tensors", packed, PACKED(num_bits=8), bits=8),
    "packed asymmetric": case("compressed-tensors", packed, PACKED(symmetric=False), symmetric=False),
    "packed act order": case("compressed-tensors-to-q8", packed, PACKED(), scattered=True),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny_llama(
        tmp_path_factory.mktemp("source"), hidden_size=64, intermediate_size=128, num_hidden_layers=2
    )


def save(source, folder, tensors, **config):
    shutil.copytree(source, folder)
    save_file(
        {name: each.contiguous().clone() for name, each in tensors.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    return folder


def quantize(source, pack, suffixes=("_proj.weight",)):
    """Returns the tensors of a quantized checkpoint, and those of a plain one with the same values."""
    torch.manual_seed(0)
    plain = load_file(source / "model.safetensors")
    stored = dict(plain)
    for name in [name for name in plain if name.endswith(suffixes)]:
        plain[name], tensors = pack(stored.pop(name).shape)
        stored |= {name.removesuffix("weight") + part: tensor for part, tensor in tensors.items()}
    return stored, plain


def config_of(settings):
    return {"quantization_config" if "quant_method" in settings else "quantization": settings}


def logits(engine, precision):
    read = functools.partial(convert_whole, engine, precision=precision)
    return Ring([load_shard(engine, range(engine.layers), read, precision, 8, core_backend())]).logits(TOKENS)


def check_logits(folder, plain_folder, precision):
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(plain_folder)(torch.tensor([TOKENS])).logits[0]
    opened = open_model("model", Folder(folder))
    assert opened.kept_as == (precision,)
    assert precision in {cost.precision for cost in costs_of(opened)}
    torch.testing.assert_close(logits(opened.engine, Precision.F32), expected, atol=1e-4, rtol=0)
    assert (logits(opened.engine, storage_precision(precision)) - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("name", CASES)
def test_values_are_read_exactly_and_kept_so_unless_the_precision_says_otherwise(source, tmp_path, name):
    precision, pack, settings = CASES[name]
    stored, plain = quantize(source, pack)
    folder = save(source, tmp_path / "stored", stored, **config_of(settings))
    checkpoint = QuantizedCheckpoint(Safetensors(Folder(folder)), *quantization_of(config_of(settings)))
    for key in [key for key in plain if key.endswith("_proj.weight")]:
        for start, end in [(3, 13), (0, len(plain[key]))]:
            assert torch.equal(checkpoint.rows(key, start, end), plain[key][start:end])
            if not precision.endswith("-to-q8"):
                raw = checkpoint.raw_rows(key, start, end)
                assert torch.equal(dequantized(checkpoint.entries[key].dtype, raw), plain[key][start:end])
    check_logits(folder, save(source, tmp_path / "plain", plain), precision)


def test_mlx_with_a_quantized_embedding_a_wider_router_and_stacked_experts(tmp_path):
    source = family_model(tmp_path / "source", "mixtral", intermediate_size=96, num_hidden_layers=1)
    stored, plain = quantize(
        source, mlx, ("_proj.weight", "embed_tokens.weight", "w1.weight", "w2.weight", "w3.weight")
    )
    at = "model.layers.0.block_sparse_moe."
    experts = len(stored[f"{at}gate.weight"])
    plain[f"{at}gate.weight"], router = mlx(plain[f"{at}gate.weight"].shape, bits=8)
    for part, tensor in router.items():
        stored[f"{at}gate.{part}"] = tensor
        for short, module in (("w1", "gate_proj"), ("w2", "down_proj"), ("w3", "up_proj")):
            each = [stored.pop(f"{at}experts.{expert}.{short}.{part}") for expert in range(experts)]
            stored[f"{at}switch_mlp.{module}.{part}"] = torch.stack(each)
    settings = MLX | {f"{at}gate": MLX | {"bits": 8}}
    folder = save(source, tmp_path / "stored", stored, quantization=settings, quantization_config=settings)
    check_logits(folder, save(source, tmp_path / "plain", plain), "mlx")


def test_a_matrix_that_is_stored_by_input_is_read_once(source, tmp_path):
    files = Folder(save(source, tmp_path / "stored", quantize(source, awq)[0]))
    checkpoint = QuantizedCheckpoint(Safetensors(files), "awq", AWQ)
    files.reads.clear()
    for start in range(0, 128, 32):
        checkpoint.raw_rows("model.layers.0.mlp.up_proj.weight", start, start + 32)
    assert len(files.reads) == len(set(files.reads)) == 3


@pytest.mark.parametrize(
    ("pack", "settings", "message"),
    [
        (
            awq,
            AWQ | {"version": "gemv"},
            "awq and version gemv, which Ringlet doesn't read. Use the original",
        ),
        (awq, AWQ | {"group_size": 32}, r"qzeros is I32 of shape \[\d+, \d+\], which doesn't suit"),
        (awq, AWQ | {"group_size": "many"}, "groups of many"),
        (gptq, GPTQ | {"bits": 3}, "gptq and bits 3"),
        (gptq, GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format marlin"),
        (functools.partial(gptq, symmetric=False), GPTQ, "other groups or zero points than config.json says"),
        (functools.partial(gptq, scattered=True), GPTQ, "other groups or zero points than config.json says"),
        (mlx, MLX | {"mode": "mxfp4"}, "mlx and mode mxfp4"),
        (mlx, MLX | {"bits": 8}, "weight is U32 of shape"),
        (functools.partial(fp8, block=(24, 48)), {"quant_method": "fp8"}, "blocks of None"),
        (
            functools.partial(fp8, block=(0, 0), suffix="other"),
            {"quant_method": "fp8"},
            "no tensor .*weight_scale",
        ),
        (packed, PACKED() | {"transform_config": {"a": 1}}, "a transform_config"),
        (packed, PACKED() | {"format": "nvfp4-pack-quantized"}, "format nvfp4-pack-quantized"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(source, tmp_path, pack, settings, message):
    folder = save(source, tmp_path / "stored", quantize(source, pack)[0], **config_of(settings))
    with pytest.raises(ModelError, match=message):
        opened = open_model("model-4bit", Folder(folder))
        logits(opened.engine, storage_precision(opened.kept_as[0]))


def test_status_says_which_checkpoint_was_converted(cluster, source, tmp_path):
    flags = []
    for name in ("awq", "fp8"):
        _, pack, settings = CASES[name]
        flags += [
            "--model",
            str(save(source, tmp_path / name, quantize(source, pack)[0], **config_of(settings))),
        ]
    node = cluster.start("a", *flags)
    assert all(node.complete("Hello", 2, model=name).choices for name in ("awq", "fp8"))
    shown = {each["model"]: each["precision"] for each in node.status()["deployments"]}
    assert shown == {"awq": "awq", "fp8": "fp8-to-q8"}
