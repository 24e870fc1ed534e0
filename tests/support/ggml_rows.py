"""Random tensors of GGUF's quantized types, most of which the `gguf` package can read but not make."""

import gguf
import numpy as np
import torch

from engines.formats.ggml import GGML_FORMATS, from_ggml
from engines.formats.matrix import Matrix
from tests.support.ggufs import write_gguf

# Where a block's f16 numbers start. Any other type has one, at its start.
HALVES = {
    "Q4_1": (0, 2),
    "Q5_1": (0, 2),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
}


def dequantized(name, raw):
    return torch.from_numpy(gguf.dequantize(raw.numpy(), gguf.GGMLQuantizationType[name]))


def ggml_matrix(name, raw):
    size, length = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    form = GGML_FORMATS[name]
    return Matrix(form, len(raw), raw.shape[1] // length * size, from_ggml(form, raw))


def with_scales(name, raw, scales):
    """Overwrites each block's scale, and any minimum, from a function of the blocks' shape."""
    length = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]][1]
    blocks = raw.view(len(raw), -1, length)
    shape = (*blocks.shape[:2], 1)
    if name == "MXFP4":
        blocks[..., :1] = (scales(shape).abs().log2().round() + 128).nan_to_num(255).clamp(0, 255)
    elif name == "IQ1_M":
        bits = scales(shape).half().view(torch.int16).int()
        blocks[..., 49::2] = blocks[..., 49::2] & 15 | (bits >> torch.arange(0, 16, 4) & 15) << 4
    elif name in ("TQ1_0", "TQ2_0"):
        blocks[..., -2:] = scales(shape).half().view(torch.uint8)
    else:
        for start in HALVES.get(name, (0,)):
            blocks[..., start : start + 2] = scales(shape).half().view(torch.uint8)
    return raw


def random_ggml(name, rows, inputs, deviation=0.05, seed=0):
    """Returns uint8 [rows, bytes of a row]: random bytes, scaled so that the weights have about that spread."""
    generator = torch.Generator().manual_seed(seed)
    size, length = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    raw = torch.randint(256, (rows, inputs // size * length), dtype=torch.uint8, generator=generator)
    unit = float(dequantized(name, with_scales(name, raw[:8], torch.ones)).square().mean().sqrt())
    return with_scales(name, raw, lambda shape: torch.randn(shape, generator=generator) * deviation / unit)


def write_random_gguf(folder, path, types):
    """Like `write_gguf`, but each matrix for which `types` names a quantized type is random in that type."""
    plain = write_gguf(folder, path.with_suffix(".plain"))
    reader = gguf.GGUFReader(plain)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for field in reader.fields.values():
        if not field.name.startswith("GGUF.") and field.name != "general.architecture":
            item_type = field.types[-1] if field.types[1:] else None
            writer.add_key_value(field.name, field.contents(), field.types[0], item_type)
    for seed, tensor in enumerate(reader.tensors):
        *outer, inputs = tensor.data.shape
        name = types(tensor.name) if outer and "ffn_gate_inp" not in tensor.name else "F32"
        if name == "F32":
            writer.add_tensor(tensor.name, tensor.data)
        else:
            raw = random_ggml(name, int(np.prod(outer)), inputs, seed=seed).view(*outer, -1)
            writer.add_tensor(tensor.name, raw.numpy(), raw_dtype=gguf.GGMLQuantizationType[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    plain.unlink()
    return path
