"""Tiny random models of any of transformers' families, and rings of the transformers engine."""

import json

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from engines.backends.core.ops import instruction_sets
from engines.formats.checkpoint import Safetensors
from engines.hf.engine import HfEngine
from engines.precision import Precision
from tests.support.shards import Folder, Model, core_backend, oracle_backend, span

VOCAB = 131
WINDOW = 6
BACKEND = core_backend() if instruction_sets() else oracle_backend()

# Each family takes those of these settings that it has.
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "ffn_dim": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rotary_dim": 8,
    "max_position_embeddings": 128,
    "sliding_window": WINDOW,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.1,
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "mamba_n_heads": 8,
    "mamba_d_state": 8,
    "mamba_chunk_size": 8,
    "vocab_size_per_layer_input": VOCAB,
    "hidden_size_per_layer_input": 32,
    "d_ff": 96,
}
WINDOWED = {"layer_types": ["sliding_attention", "full_attention"] * 2}
RECURRENT = {"layer_types": ["linear_attention", "full_attention"] * 2}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 32, "head_dim": 8}
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
T5 = {"num_decoder_layers": 2, "num_layers": 2, "d_kv": 16, "decoder_start_token_id": 0}
SPECIAL = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "nemotron_h": {
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "ssm_state_size": 8,
        "chunk_size": 8,
        "moe_shared_expert_intermediate_size": 32,
    },
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT,
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3_text": WINDOWED,
    "gemma3n_text": WINDOWED | {"num_kv_shared_layers": 2, "activation_sparsity_pattern": [0.5, 0.0] * 2},
    "gemma4_text": WINDOWED | {"num_kv_shared_layers": 2, "global_head_dim": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": WINDOW},
    "granite": {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.5},
    "granitemoehybrid": RECURRENT | {"shared_intermediate_size": 32},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8, "n_groups": 2, "state_size": 8, "chunk_size": 8},
    "opt": {"word_embed_proj_dim": 32, "init_std": 0.1},
    "qwen2": {"use_sliding_window": True, "max_window_layers": 2},
    "qwen3_5_text": RECURRENT,
    "qwen3_5_moe_text": RECURRENT,
    "qwen3_next": RECURRENT,
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2, "chunk_size": 8},
    "t5": T5,
    "mt5": T5,
    "umt5": T5,
    "switch_transformers": T5
    | {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1, "expert_capacity": 3},
}


def tiny_config(family, **settings):
    kind = CONFIG_MAPPING[family]
    names = {kind.attribute_map.get(name, name): value for name, value in COMMON.items()}
    common = {name: value for name, value in names.items() if name in kind.__dataclass_fields__}
    return kind(**common | SPECIAL.get(family, {}) | settings)


def auto(config):
    return AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM


def save_random(config, folder):
    torch.manual_seed(0)
    model = auto(config).from_config(config).requires_grad_(False)
    for parameter in model.parameters():
        if parameter.min() == parameter.max():  # norms start at one and biases at zero, which hides a mistake
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def reference(folder, kind=AutoModelForCausalLM):
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return kind.from_pretrained(folder, dtype=torch.float32, **options).eval().requires_grad_(False)


class HfModel(Model):
    """A model on the transformers engine, even of a family that the native engine would take."""

    def __init__(self, folder, precision=Precision.F32, **settings):
        self.files = Folder(folder)
        self.checkpoint = Safetensors(self.files)
        config = json.loads((folder / "config.json").read_text()) | settings
        self.engine = HfEngine(config, self.checkpoint)
        self.precision = precision
        self._parts = {}


def random_tokens(count, seed=0):
    return torch.randint(3, VOCAB, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def pages_of(slot):
    return range(8 * slot, 8 * slot + 8)


def interleaved(ring, *pieces):
    """Each sequence's tokens and logits. They share batches, each in pieces of its own sizes."""
    sequences = [random_tokens(sum(sizes), seed=slot) for slot, sizes in enumerate(pieces)]
    logits = [[] for _ in pieces]
    for turn in range(max(map(len, pieces))):
        spans = [
            span(sum(sizes[:turn]), sizes[turn], pages_of(slot), slot=slot)
            for slot, sizes in enumerate(pieces)
            if turn < len(sizes)
        ]
        tokens = [token for each in spans for token in sequences[each.slot][each.position : each.end]]
        for each, rows in zip(spans, ring.run(tokens, *spans).split([s.count for s in spans]), strict=True):
            logits[each.slot].append(rows)
    return zip(sequences, map(torch.cat, logits), strict=True)
