"""Sentence models, saved by sentence-transformers itself."""

import functools
import json
import string
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
VOCABULARY = ["<s>", "<pad>", "</s>", "<unk>", *string.printable]


@functools.cache
def minilm_folder():
    wanted = ["*.json", "model.safetensors"]
    return Path(snapshot_download(MINILM, allow_patterns=wanted, ignore_patterns=["onnx/*", "openvino/*"]))


def tiny_encoder(folder, kind="bert", max_length=512, **settings):
    """A random encoder with no modules.json. Each character is a token."""
    sizes = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes["hidden_dim" if kind == "distilbert" else "intermediate_size"] = 80
    config = AutoConfig.for_model(
        kind, vocab_size=len(VOCABULARY), pad_token_id=1, initializer_range=0.15, **sizes | settings
    )
    torch.manual_seed(0)
    model = AutoModel.from_config(config).requires_grad_(False)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)

    tokenizer = Tokenizer(models.WordLevel({piece: i for i, piece in enumerate(VOCABULARY)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 0), ("</s>", 2)])
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", model_max_length=max_length
    )
    wrapped.save_pretrained(folder)
    return folder


def with_modules(folder, *modules, **options):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.base.modules import Transformer

    model = SentenceTransformer(modules=[Transformer(str(folder)), *modules], device="cpu", **options)
    model.save(str(saved := folder.with_name(f"{folder.name}-saved")), create_model_card=False)
    return saved


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def reference_vectors(folder, texts, **options):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu").encode(texts, convert_to_tensor=True, **options)
