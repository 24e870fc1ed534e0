"""Checkpoints in Llama 3 70B's shapes, or a fraction of its widths. Their weights are holes in sparse files."""

import json
import math

import gguf
from transformers import LlamaConfig

from tests.support.ggufs import KEYS, MODULES, tokenizer_keys
from tests.support.models import END, START, write_tokenizer

SHARD_BYTES = 5 * 10**9  # as Meta's checkpoint is cut


def config_70b(divisor=1):
    return LlamaConfig(
        vocab_size=128256 // divisor,
        hidden_size=8192 // divisor,
        intermediate_size=28672 // divisor,
        num_hidden_layers=80,
        num_attention_heads=max(8, 64 // divisor),
        num_key_value_heads=max(1, 8 // divisor),
        max_position_embeddings=8192,
        bos_token_id=START,
        eos_token_id=END,
        dtype="bfloat16",
    )


def tensor_shapes(config):
    """In the order of the model's modules, which is the order in which transformers fills its files."""
    width, mlp = config.hidden_size, config.intermediate_size
    kv = config.num_key_value_heads * config.head_dim
    layer = {
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (kv, width),
        "self_attn.v_proj": (kv, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (mlp, width),
        "mlp.up_proj": (mlp, width),
        "mlp.down_proj": (width, mlp),
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
    }
    yield None, "model.embed_tokens", (config.vocab_size, width)
    for index in range(config.num_hidden_layers):
        yield from ((index, module, shape) for module, shape in layer.items())
    yield None, "model.norm", (width,)
    yield None, "lm_head", (config.vocab_size, width)


def sparse_safetensors(folder, config, shard_bytes=SHARD_BYTES):
    folder.mkdir()
    config.save_pretrained(folder)
    write_tokenizer(folder)
    shards, room = [], 0
    for layer, module, shape in tensor_shapes(config):
        if 2 * math.prod(shape) > room:
            shards.append({})
            room = shard_bytes
        room -= 2 * math.prod(shape)
        shards[-1][f"{module}.weight" if layer is None else f"model.layers.{layer}.{module}.weight"] = shape
    index = {}
    for number, shapes in enumerate(shards, 1):
        header, end = {}, 0
        for name, shape in sorted(shapes.items()):  # as the safetensors package lays them out
            start, end = end, end + 2 * math.prod(shape)
            header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        path = folder / f"model-{number:05}-of-{len(shards):05}.safetensors"
        with path.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(file.tell() + end)
        index |= dict.fromkeys(shapes, path.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return folder


def sparse_gguf(folder, config, kind):
    folder.mkdir()
    write_tokenizer(folder)
    path = folder / f"model-{kind}.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    keys = {f"llama.{key}": getattr(config, name, None) for key, name in KEYS.items()}
    keys |= tokenizer_keys(folder / "tokenizer.json", vocab_size=config.vocab_size)
    keys |= {
        "llama.rope.freq_base": 5e5,
        "tokenizer.ggml.bos_token_id": START,
        "tokenizer.ggml.eos_token_id": END,
    }
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    total = 0
    for layer, module, shape in tensor_shapes(config):
        stored = gguf.GGMLQuantizationType[kind if len(shape) > 1 else "F32"]
        weights, block_bytes = gguf.GGML_QUANT_SIZES[stored]
        size = math.prod(shape) // weights * block_bytes
        name = f"{MODULES[module]}.weight" if layer is None else f"blk.{layer}.{MODULES[module]}.weight"
        writer.add_tensor_info(name, shape, "float32", size, raw_dtype=stored)
        total += size + -size % gguf.GGUF_DEFAULT_ALIGNMENT
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        header = path.stat().st_size
        file.truncate(header + -header % gguf.GGUF_DEFAULT_ALIGNMENT + total)
    return folder


def fill(folder, entries):
    """Writes small finite numbers over the holes, whether they are read as BF16, F16 or F32."""
    for entry in entries.values():
        with (folder / entry.file).open("r+b") as file:
            file.seek(entry.offset)
            file.write((b"\x11\x3c\x52\xbb\x23\x3b\x74\x3a" * (entry.length // 8 + 1))[: entry.length])
