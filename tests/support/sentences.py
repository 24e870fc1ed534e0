"""Sentence models, saved by sentence-transformers itself."""

import functools
import json
import string
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, PreTrainedTokenizerFast

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
VOCABULARY = ["<s>", "<pad>", "</s>", "<unk>", *string.printable]
QWEN3 = {"num_key_value_heads": 2, "head_dim": 16}
PAIR_TEMPLATE = (
    "{% set by_role = namespace(system='Is it?') %}"
    "{% for m in messages if m.role == 'system' %}{% set by_role.system = m.content %}{% endfor %}"
    "<s>{{ by_role.system }}{% for m in messages if m.role in ('query', 'document') %}"
    "[{{ m.role[0] }}]{{ m.content }}{% endfor %}</s>Say:"
)


@functools.cache
def minilm_folder(name=MINILM):
    wanted = ["*.json", "model.safetensors"]
    return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=["onnx/*", "openvino/*"]))


def tiny_encoder(folder, kind="bert", max_length=512, auto=AutoModel, template=None, **settings):
    """A random encoder, or decoder, with no modules.json. Each character is a token."""
    sizes = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes["hidden_dim" if kind == "distilbert" else "intermediate_size"] = 80
    if kind == "qwen3":
        sizes |= QWEN3
    config = AutoConfig.for_model(
        kind, vocab_size=len(VOCABULARY), pad_token_id=1, initializer_range=0.15, **sizes | settings
    )
    torch.manual_seed(0)
    model = auto.from_config(config).requires_grad_(False)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)

    tokenizer = Tokenizer(models.WordLevel({piece: i for i, piece in enumerate(VOCABULARY)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", [("<s>", 0), ("</s>", 2)]
    )
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        model_max_length=max_length,
        chat_template=template,
        model_input_names=["input_ids", "attention_mask"]
        + ["token_type_ids"] * (kind in ("bert", "nomic_bert")),
    )
    wrapped.save_pretrained(folder)
    return folder


def tiny_classifier(folder, kind="bert", **settings):
    return tiny_encoder(folder, kind, auto=AutoModelForSequenceClassification, **{"num_labels": 1} | settings)


def tiny_decoder_embedder(folder, **settings):
    """Laid out as Qwen3-Embedding is: a bare decoder, last-token pooling, and a prompt for queries."""
    from sentence_transformers.base.modules import Normalize
    from sentence_transformers.sentence_transformer.modules import Pooling

    bare = tiny_encoder(folder.with_name(f"{folder.name}-bare"), "qwen3", **settings)
    saved = with_modules(bare, Pooling(48, "lasttoken"), Normalize(), prompts={"query": "Find\nQuery:"})
    edit_json(saved / "config.json", architectures=["Qwen3ForCausalLM"])
    return saved.rename(folder)


def tiny_decoder_reranker(folder, tokens=(40, 50), **settings):
    """Laid out as Qwen3-Reranker is: a causal model, a template for pairs, and LogitScore."""
    from sentence_transformers import CrossEncoder
    from sentence_transformers.base.modules import Transformer
    from sentence_transformers.cross_encoder.modules import LogitScore
    from transformers import AutoModelForCausalLM

    bare = folder.with_name(f"{folder.name}-bare")
    tiny_encoder(bare, "qwen3", auto=AutoModelForCausalLM, template=PAIR_TEMPLATE, **settings)
    modules = [Transformer(str(bare), transformer_task="text-generation"), LogitScore(*tokens)]
    model = CrossEncoder(modules=modules, device="cpu", prompts={"q": "Does it?"}, default_prompt_name="q")
    model.save(str(folder), create_model_card=False)
    return folder


def with_modules(folder, *modules, **options):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.base.modules import Transformer

    model = SentenceTransformer(modules=[Transformer(str(folder)), *modules], device="cpu", **options)
    model.save(str(saved := folder.with_name(f"{folder.name}-saved")), create_model_card=False)
    return saved


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def reference_scores(folder, query, documents, **options):
    from sentence_transformers import CrossEncoder

    pairs = [(query, document) for document in documents]
    return CrossEncoder(str(folder), device="cpu").predict(pairs, convert_to_tensor=True, **options)


def reference_vectors(folder, texts, **options):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu").encode(texts, convert_to_tensor=True, **options)
