"""Real checkpoints, small enough to make in a test."""

import functools
import json
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Tokens 0 to 255 are the bytes.
START, END, END_OF_TURN = 256, 257, 258
VOCAB = 259
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}<eot>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant>{% endif %}"
)


@functools.cache
def hub_folder(name):
    return Path(
        snapshot_download(name, allow_patterns=["*.json", "model.safetensors"], ignore_patterns=["*/*"])
    )


def write_tokenizer(folder):
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    vocab = {chr(byte): byte for byte in visible} | {chr(256 + i): byte for i, byte in enumerate(hidden)}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<eot>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    write_tokenizer(folder)
    return folder


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def tiny_config(kind=LlamaConfig, **settings):
    defaults = dict(  # noqa: C408
        vocab_size=VOCAB,
        hidden_size=64,
        intermediate_size=160,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=512,
        bos_token_id=START,
        eos_token_id=END,
        pad_token_id=None,
        initializer_range=0.15,
    )
    return kind(**defaults | settings)


def random_model(config, seed=0, kind=AutoModelForCausalLM):
    torch.manual_seed(seed)
    model = kind.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    # Norms start at one and biases at zero, which would hide a mistake.
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 or name.endswith("_bias"):
            parameter += 0.2 * torch.randn_like(parameter)
        if name.endswith("A_log"):
            parameter -= 4  # a state would otherwise be forgotten within a token or two
        if config.model_type.startswith("gemma4") and name.endswith("k_norm.weight"):
            parameter *= 0.15  # nothing else scales its scores, and so sharp a softmax magnifies any rounding
    for name, buffer in model.named_buffers():
        if name.endswith(("correction_bias", "layer_scalar")):
            buffer += 0.2 * torch.randn_like(buffer)
    return model


def tiny_llama(folder, seed=0, **settings):
    return save(random_model(tiny_config(**settings), seed), folder)


def scripted_llama(folder, *scripts, **settings):
    """Follows each token of a script with the next. Its end-of-turn id is only in generation_config.json."""
    settings = {"num_hidden_layers": 2, "max_position_embeddings": 4096, **settings}
    model = random_model(tiny_config(hidden_size=288, **settings))
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    model.model.norm.weight.fill_(1)
    model.model.embed_tokens.weight.copy_(torch.eye(VOCAB, 288))
    model.lm_head.weight.zero_()
    for script in scripts:
        model.lm_head.weight[list(script[1:]), list(script[:-1])] = 10
    model.generation_config.eos_token_id = [END, END_OF_TURN]
    return save(model, folder)


def reference(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return model.eval().requires_grad_(False)


def greedy(model, tokens, count):
    """transformers' next `count` tokens, going on past any end of text."""
    output = model.generate(torch.tensor([tokens]), do_sample=False, max_new_tokens=count, eos_token_id=None)
    return output[0, len(tokens) :].tolist()


def text_of(tokens):
    return bytes(token for token in tokens if token < 256).decode(errors="replace")
