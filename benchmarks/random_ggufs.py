"""Writes GGUF files with a real model's shapes and types, and random weights, which time just as well."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from tests.support.ggml_rows import random_ggml

Setting = int | float | str | list[int] | list[bool]
DEVIATION = 0.02
POOL_BLOCKS = 262_147  # A prime above any vocabulary, so that no two rows of a matrix are alike.


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    kind: str = "F32"
    deviation: float = DEVIATION
    mean: float | np.ndarray = 0

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def nbytes(self) -> int:
        weights, length = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.kind]]
        return math.prod(self.shape) // weights * length


@dataclass(frozen=True)
class Shapes:
    architecture: str
    vocab_size: int
    settings: dict[str, Setting]
    tensors: list[Tensor]


def norms(prefix: str, width: int, *names: str) -> Iterator[Tensor]:
    for name in names:
        yield Tensor(f"{prefix}{name}.weight", (width,), mean=1)


def q4_k_m(index: int, layers: int, **shapes: tuple[int, ...]) -> Iterator[Tensor]:
    """Gives a layer's matrices the types of a Q4_K_M file, in which half of the layers have some in Q6_K."""
    eighth = layers // 8
    more_bits = index < eighth or index >= 7 * layers // 8 or (index - eighth) % 3 == 2
    for name, shape in shapes.items():
        kind = "Q6_K" if more_bits and name in ("attn_v", "attn_qkv", "ffn_down", "ffn_down_exps") else "Q4_K"
        yield Tensor(f"blk.{index}.{name}.weight", shape, kind)


def mlp_shapes(width: int, inner: int) -> dict[str, tuple[int, int]]:
    return {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}


def attention_shapes(width: int, heads: int, kv_heads: int, dim: int) -> dict[str, tuple[int, int]]:
    return {
        "attn_q": (heads * dim, width),
        "attn_k": (kv_heads * dim, width),
        "attn_v": (kv_heads * dim, width),
        "attn_output": (width, heads * dim),
    }


def untied_head(vocab_size: int, width: int, deviation: float = DEVIATION) -> list[Tensor]:
    return [
        Tensor("token_embd.weight", (vocab_size, width), "Q4_K", deviation),
        Tensor("output.weight", (vocab_size, width), "Q6_K"),
        *norms("", width, "output_norm"),
    ]


def llama_8b(
    layers: int,
    vocab_size: int = 128_256,
    width: int = 4096,
    inner: int = 14_336,
    heads: int = 32,
    kv_heads: int = 8,
) -> Shapes:
    """Llama 3.1 8B as Q4_K_M. It has 32 layers."""
    dim = width // heads
    tensors = untied_head(vocab_size, width)
    for index in range(layers):
        tensors += norms(f"blk.{index}.", width, "attn_norm", "ffn_norm")
        tensors += q4_k_m(
            index, layers, **attention_shapes(width, heads, kv_heads, dim), **mlp_shapes(width, inner)
        )
    settings: dict[str, Setting] = {
        "block_count": layers,
        "context_length": 131_072,
        "embedding_length": width,
        "feed_forward_length": inner,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 5e5,
        "rope.dimension_count": dim,
    }
    return Shapes("llama", vocab_size, settings, tensors)


def qwen3_30b(
    layers: int,
    vocab_size: int = 151_936,
    width: int = 2048,
    inner: int = 768,
    heads: int = 32,
    kv_heads: int = 4,
    experts: int = 128,
) -> Shapes:
    """Qwen3-30B-A3B as Q4_K_M. It has 48 layers, in each of which a token takes 8 of the experts."""
    dim = 128
    stacks = {f"{name}_exps": (experts, *shape) for name, shape in mlp_shapes(width, inner).items()}
    # The embedding outweighs what the layers add, so that a prompt's tokens spread over all of the experts.
    tensors = untied_head(vocab_size, width, deviation=4)
    for index in range(layers):
        prefix = f"blk.{index}."
        tensors += norms(prefix, width, "attn_norm", "ffn_norm")
        tensors += norms(prefix, dim, "attn_q_norm", "attn_k_norm")
        tensors.append(Tensor(f"{prefix}ffn_gate_inp.weight", (experts, width)))
        tensors += q4_k_m(index, layers, **attention_shapes(width, heads, kv_heads, dim), **stacks)
    settings: dict[str, Setting] = {
        "block_count": layers,
        "context_length": 40_960,
        "embedding_length": width,
        "feed_forward_length": 8 * inner,
        "expert_count": experts,
        "expert_used_count": 8,
        "expert_feed_forward_length": inner,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": dim,
        "attention.value_length": dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
    }
    return Shapes("qwen3moe", vocab_size, settings, tensors)


def qwen3_5(layers: int) -> Shapes:
    """Qwen3.5-0.8B as Q4_K_M. It has 24 layers: three of gated delta net, and then one of attention."""
    vocab_size, width, inner = 248_320, 1024, 3584
    heads, kv_heads, dim = 8, 2, 256
    delta_heads, delta_dim = 16, 128
    delta_width = delta_heads * delta_dim
    tensors = [Tensor("token_embd.weight", (vocab_size, width), "Q6_K"), *norms("", width, "output_norm")]
    for index in range(layers):
        prefix = f"blk.{index}."
        tensors += norms(prefix, width, "attn_norm", "post_attention_norm")
        if index % 4 == 3:
            tensors += norms(prefix, dim, "attn_q_norm", "attn_k_norm")
            mixer = {
                "attn_q": (2 * heads * dim, width),  # with the output's gate
                "attn_k": (kv_heads * dim, width),
                "attn_v": (kv_heads * dim, width),
                "attn_output": (width, heads * dim),
            }
        else:
            tensors += [
                *norms(prefix, delta_dim, "ssm_norm"),
                Tensor(f"{prefix}ssm_conv1d.weight", (3 * delta_width, 4), deviation=0.3),
                Tensor(f"{prefix}ssm_dt.bias", (delta_heads,), deviation=1, mean=-3),
                Tensor(f"{prefix}ssm_a", (delta_heads,), mean=-1),
            ]
            mixer = {
                "attn_qkv": (3 * delta_width, width),
                "attn_gate": (delta_width, width),
                "ssm_alpha": (delta_heads, width),
                "ssm_beta": (delta_heads, width),
                "ssm_out": (width, delta_width),
            }
        tensors += q4_k_m(index, layers, **mixer, **mlp_shapes(width, inner))
    settings: dict[str, Setting] = {
        "block_count": layers,
        "context_length": 262_144,
        "embedding_length": width,
        "feed_forward_length": inner,
        "full_attention_interval": 4,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": dim,
        "attention.value_length": dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e7,
        "rope.dimension_count": dim // 4,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": 4,
        "ssm.state_size": delta_dim,
        "ssm.group_count": delta_heads,
        "ssm.time_step_rank": delta_heads,
        "ssm.inner_size": delta_width,
    }
    return Shapes("qwen35", vocab_size, settings, tensors)


def gemma4(layers: int) -> Shapes:
    """Gemma 4 E2B as Q4_K_M. It has 35 layers: four with a window, and then one without.

    The last 20 read the keys and values of earlier layers, and have MLPs twice as wide. With fewer layers,
    that share is rounded down to whole runs of five.
    """
    vocab_size, width, inner, each = 262_144, 1536, 6144, 256
    heads, sliding_dim, full_dim = 8, 256, 512
    sharing = layers * 20 // 35 // 5 * 5
    slides = [index % 5 != 4 for index in range(layers)]
    inners = [inner] * (layers - sharing) + [2 * inner] * sharing
    factors = np.where(np.arange(full_dim // 2) < full_dim // 8, 1, 1e30)  # a quarter of the pairs turn
    tensors = [
        Tensor("token_embd.weight", (vocab_size, width), "Q6_K"),
        Tensor("per_layer_token_embd.weight", (vocab_size, layers * each), "Q6_K"),
        Tensor("per_layer_model_proj.weight", (layers * each, width), "BF16"),
        Tensor("rope_freqs.weight", factors.shape, deviation=0, mean=factors),
        *norms("", each, "per_layer_proj_norm"),
        *norms("", width, "output_norm"),
    ]
    for index in range(layers):
        prefix = f"blk.{index}."
        dim = sliding_dim if slides[index] else full_dim
        matrices = {"attn_q": (heads * dim, width), "attn_output": (width, heads * dim)}
        matrices |= {"inp_gate": (each, width), "proj": (width, each)}
        tensors += norms(prefix, width, "attn_norm", "post_attention_norm")
        tensors += norms(prefix, width, "ffn_norm", "post_ffw_norm", "post_norm")
        # Gemma 4 doesn't scale its scores, so the norm's weights must.
        tensors.append(Tensor(f"{prefix}attn_q_norm.weight", (dim,), mean=dim**-0.5))
        tensors.append(Tensor(f"{prefix}layer_output_scale.weight", (1,), mean=0.9))
        if index < layers - sharing:
            tensors += norms(prefix, dim, "attn_k_norm")
            matrices |= {"attn_k": (dim, width), "attn_v": (dim, width)}
        tensors += q4_k_m(index, layers, **matrices, **mlp_shapes(width, inners[index]))
    settings: dict[str, Setting] = {
        "block_count": layers,
        "context_length": 131_072,
        "embedding_length": width,
        "embedding_length_per_layer_input": each,
        "feed_forward_length": inners,
        "final_logit_softcapping": 30.0,
        "attention.head_count": heads,
        "attention.head_count_kv": 1,
        "attention.key_length": full_dim,
        "attention.value_length": full_dim,
        "attention.key_length_swa": sliding_dim,
        "attention.value_length_swa": sliding_dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.shared_kv_layers": sharing,
        "attention.sliding_window": 512,
        "attention.sliding_window_pattern": slides,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
        "rope.dimension_count": full_dim,
        "rope.dimension_count_swa": sliding_dim,
    }
    return Shapes("gemma4", vocab_size, settings, tensors)


def gpt_oss(layers: int) -> Shapes:
    """gpt-oss-20b with MXFP4 experts and the rest as Q8_0. It has 24 layers, every other one with a window."""
    vocab_size, width, experts = 201_088, 2880, 32
    heads, kv_heads, dim = 64, 8, 64
    matrices = {
        "attn_q": ((heads * dim, width), "Q8_0"),
        "attn_k": ((kv_heads * dim, width), "Q8_0"),
        "attn_v": ((kv_heads * dim, width), "Q8_0"),
        "attn_output": ((width, heads * dim), "Q8_0"),
        "ffn_gate_inp": ((experts, width), "F32"),
        "ffn_gate_exps": ((experts, width, width), "MXFP4"),
        "ffn_up_exps": ((experts, width, width), "MXFP4"),
        "ffn_down_exps": ((experts, width, width), "MXFP4"),
    }
    tensors = [
        # It outweighs what the layers add, so that a prompt's tokens spread over all of the experts.
        Tensor("token_embd.weight", (vocab_size, width), "Q8_0", deviation=4),
        Tensor("output.weight", (vocab_size, width), "Q8_0"),
        *norms("", width, "output_norm"),
    ]
    for index in range(layers):
        prefix = f"blk.{index}."
        tensors += norms(prefix, width, "attn_norm", "post_attention_norm")
        tensors.append(Tensor(f"{prefix}attn_sinks.weight", (heads,)))
        for name, (shape, kind) in matrices.items():
            tensors.append(Tensor(f"{prefix}{name}.weight", shape, kind))
            tensors.append(Tensor(f"{prefix}{name}.bias", shape[:-1]))
    settings: dict[str, Setting] = {
        "block_count": layers,
        "context_length": 131_072,
        "embedding_length": width,
        "feed_forward_length": width,
        "expert_count": experts,
        "expert_used_count": 4,
        "expert_feed_forward_length": width,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": dim,
        "attention.value_length": dim,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.sliding_window": 128,
        "rope.freq_base": 150_000.0,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0,
        "rope.scaling.original_context_length": 4096,
    }
    return Shapes("gpt-oss", vocab_size, settings, tensors)


def add_tokenizer(writer: gguf.GGUFWriter, vocab_size: int) -> None:
    """Makes a byte-level BPE whose further tokens are numbers, so that each token of an answer is streamed."""
    tokens = [*gguf.vocab.bytes_to_unicode().values(), "<|endoftext|>"]
    end = len(tokens) - 1
    tokens += map(str, range(10, 10 + vocab_size - len(tokens)))
    types = [gguf.TokenType.NORMAL] * vocab_size
    types[end] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges(["1 0"])
    writer.add_bos_token_id(end)
    writer.add_eos_token_id(end)


@functools.cache
def block_pool(kind: str, deviation: float) -> np.ndarray:
    weights, _ = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    return random_ggml(kind, POOL_BLOCKS, weights, deviation).numpy()


def values(tensor: Tensor, seed: int) -> np.ndarray:
    if tensor.kind in ("F32", "BF16"):
        floats = np.random.default_rng(seed).normal(tensor.mean, tensor.deviation, tensor.shape)
        return gguf.quantize(floats.astype(np.float32), gguf.GGMLQuantizationType[tensor.kind])
    # Copying blocks from a pool is many times as fast as drawing each.
    _, length = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[tensor.kind]]
    count = tensor.nbytes // length
    pool = block_pool(tensor.kind, tensor.deviation)
    first = np.random.default_rng(seed).integers(len(pool))
    return pool.take((first + np.arange(count)) % len(pool), axis=0)


def write(shapes: Shapes, path: Path, seconds: float = math.inf) -> None:
    """Holds one tensor at a time. It raises TimeoutError if it takes more than so many seconds."""
    deadline = time.monotonic() + seconds
    partial = path.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, shapes.architecture)
    adders: dict[type, Callable] = {
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    for key, value in shapes.settings.items():
        adders[type(value)](f"{shapes.architecture}.{key}", value)
    add_tokenizer(writer, shapes.vocab_size)
    for tensor in shapes.tensors:
        kind = gguf.GGMLQuantizationType[tensor.kind]
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.nbytes, raw_dtype=kind)
    with contextlib.closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for seed, tensor in enumerate(shapes.tensors):
            if time.monotonic() >= deadline:
                raise TimeoutError(f"it took more than {seconds:.0f} s")
            writer.write_tensor_data(values(tensor, seed))
    partial.rename(path)
