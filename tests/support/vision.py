"""Tiny random models that see, and transformers' own processors and models as their reference."""

import base64
import copy
import io
import json

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer

from tests.support.families import FAMILIES, SLIDING, rope
from tests.support.models import random_model, save, tiny_config

VOCAB = 320
TILE_TOKENS = [f"<row_{y}_col_{x}>" for y in range(1, 5) for x in range(1, 5)]
TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *TILE_TOKENS]
TOKENS += ["[IMG]", "[IMG_BREAK]", "[IMG_END]", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
TOKENS += ["<start_of_image>", "<image_soft_token>", "<end_of_image>", "<|image>", "<|image|>", "<image|>"]
TOKENS += ["<pad>"]
IDS = {token: number for number, token in enumerate(TOKENS, 259)}

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{% if m.content is string %} {{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<eot>"
    "{% endfor %}{% if add_generation_prompt %}<s>assistant>{% endif %}"
)
TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
TOWER |= {"initializer_range": 0.1, "patch_size": 4}
QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 48, "depth": 3, "num_heads": 2, "out_hidden_size": 64}
QWEN_TOWER |= {"patch_size": 4, "num_position_embeddings": 36, "initializer_range": 0.1}
GEMMA4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 512}
GEMMA4_TOWER |= {"pooling_kernel_size": 2}
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
AXES = rope("default", mrope_section=[4, 2, 2]) | {"head_dim": 16}
GEMMA3_TEXT = FAMILIES["gemma3"][1] | {"num_hidden_layers": 4, "layer_types": [SLIDING, "full_attention"] * 2}
BOTH_WAYS = {"use_bidirectional_attention": "vision"}

# Each has its decoder, its tower, its other settings, its row token, and what its template writes for an image.
SEEING = {
    "idefics3": (FAMILIES["llama"], TOWER | {"image_size": 16}, {"scale_factor": 2}, "<image>", "<image>"),
    "smolvlm": (FAMILIES["llama"], TOWER | {"image_size": 16}, {"scale_factor": 2}, "<image>", "<image>"),
    "mistral3": (FAMILIES["ministral3"], TOWER | {"image_size": 64, "head_dim": 16}, {}, "[IMG]", "[IMG]"),
    "qwen3_vl": (
        ("Qwen3VLText", AXES),
        QWEN_TOWER | {"deepstack_visual_indexes": [0, 1, 2]},
        {},
        "<|image_pad|>",
        QWEN_IMAGE,
    ),
    "qwen3_5": (FAMILIES["qwen3_5"], QWEN_TOWER, {}, "<|image_pad|>", QWEN_IMAGE),
    "qwen3_5_moe": (FAMILIES["qwen3_5_moe"], QWEN_TOWER, {}, "<|image_pad|>", QWEN_IMAGE),
    "gemma3": (
        ("Gemma3Text", GEMMA3_TEXT),
        TOWER | {"image_size": 48, "vision_use_head": False},
        {"mm_tokens_per_image": 36},
        "<image_soft_token>",
        "<start_of_image>",
    ),
    "gemma4": (
        FAMILIES["gemma4"],
        GEMMA4_TOWER | {"use_clipped_linears": True},
        {},
        "<|image|>",
        "<|image|>",
    ),
    "gemma4 large": (
        ("Gemma4Text", FAMILIES["gemma4 large"][1] | BOTH_WAYS),
        GEMMA4_TOWER | {"standardize": True},
        {},
        "<|image|>",
        "<|image|>",
    ),
}


def picture(width, height, seed=0):
    """Coarse noise, which survives resizing."""
    noise = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return Image.fromarray(noise).resize((width, height))


def file_of(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def base64_of(image):
    return base64.b64encode(image if isinstance(image, bytes) else file_of(image)).decode()


def data_url(image):
    return f"data:image/png;base64,{base64_of(image)}"


def openai_message(*parts, role="user"):
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in parts
    ]
    return {"role": role, "content": content}


def seeing_model(folder, name):
    (decoder, settings), tower, extra, row_token, written = SEEING[name]
    settings = copy.deepcopy(settings) | {"vocab_size": VOCAB, "max_position_embeddings": 2048}
    if settings.get("vocab_size_per_layer_input"):
        settings["vocab_size_per_layer_input"] = VOCAB
    text = tiny_config(getattr(transformers, f"{decoder}Config"), **settings).to_dict()
    kind = transformers.CONFIG_MAPPING[name.split()[0]]
    config = kind(text_config=text, vision_config=dict(tower), **extra)
    config.image_token_id = IDS[row_token]
    config.tie_word_embeddings = text.get("tie_word_embeddings", False)
    model = random_model(config, kind=transformers.AutoModelForImageTextToText)
    if name == "gemma3":  # it starts as zeros, with which every image would be the same
        model.model.multi_modal_projector.mm_input_projection_weight.normal_(std=0.2)
    save(model, folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["chat_template"] = TEMPLATE.replace("IMAGE", written)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def _processor(name, folder):
    """Returns transformers' processor, set up as the family's published ones are, at the tiny model's sizes."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    kind = name.split()[0]
    if kind in ("idefics3", "smolvlm"):
        images = transformers.Idefics3ImageProcessorPil(
            size={"longest_edge": 64}, max_image_size={"longest_edge": 16}
        )
        return transformers.Idefics3Processor(images, tokenizer, image_seq_len=4)
    if kind == "gemma3":
        names = {
            "boi_token": "<start_of_image>",
            "image_token": "<image_soft_token>",
            "eoi_token": "<end_of_image>",
        }
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, extra_special_tokens=names)
        images = transformers.Gemma3ImageProcessorPil(size={"height": 48, "width": 48})
        return transformers.Gemma3Processor(images, tokenizer, image_seq_length=36)
    return _WithoutTorchvision(kind, tokenizer)


class _WithoutTorchvision:
    """Stands in for the processors that need torchvision. The image processors are the real ones."""

    def __init__(self, kind, tokenizer):
        self.kind = kind
        self.tokenizer = tokenizer

    def __call__(self, text, images, **_):
        if self.kind == "gemma4":
            inputs = dict(
                transformers.Gemma4ImageProcessorPil(patch_size=4, pooling_kernel_size=2)(
                    images[0], return_tensors="pt"
                )
            )
            token = "<|image|>"
            runs = [
                f"<|image>{token * int(count)}<image|>" for count in inputs.pop("num_soft_tokens_per_image")
            ]
        elif self.kind == "mistral3":
            processor = transformers.PixtralImageProcessorPil(size={"longest_edge": 64}, patch_size=8)
            inputs = dict(processor(images[0], return_tensors="pt"))
            token = "[IMG]"
            lines = [
                (token * (width // 8) + "[IMG_BREAK]") * (height // 8)
                for height, width in inputs["image_sizes"].tolist()
            ]
            runs = [each.removesuffix("[IMG_BREAK]") + "[IMG_END]" for each in lines]
        else:
            size = {"shortest_edge": 64 * 8**2, "longest_edge": 2048 * 8**2}
            processor = transformers.Qwen2VLImageProcessorPil(
                size=size, patch_size=4, image_mean=0.5, image_std=0.5
            )
            inputs = dict(processor(images[0], return_tensors="pt"))
            token = "<|image_pad|>"
            runs = [token * int(grid.prod() // 4) for grid in inputs["image_grid_thw"]]
        text = "".join(piece + run for piece, run in zip(text[0].split(token), [*runs, ""], strict=True))
        ids = torch.tensor([self.tokenizer.encode(text)])
        types = {} if self.kind == "mistral3" else {"mm_token_type_ids": (ids == IDS[token]).long()}
        return inputs | types | {"input_ids": ids}


class Reference:
    def __init__(self, name, folder):
        self.processor = _processor(name, folder)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, attn_implementation="eager"
        )
        self.model.requires_grad_(False)

    def inputs(self, *parts):
        """Those of one message of the user's, with these texts and pictures."""
        content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts]
        text = self.processor.tokenizer.apply_chat_template(
            [{"role": "user", "content": content}], tokenize=False, add_generation_prompt=True
        )
        images = [part for part in parts if not isinstance(part, str)]
        return self.processor(text=[text], images=[images], return_tensors="pt")

    def greedy(self, parts, count):
        """Returns the next tokens, going on past any end of text, and the logits from which each was chosen."""
        inputs = self.inputs(*parts)
        options = {"output_logits": True, "return_dict_in_generate": True}
        output = self.model.generate(
            **inputs, do_sample=False, max_new_tokens=count, eos_token_id=None, **options
        )
        return output.sequences[0, -count:].tolist(), torch.cat(output.logits)
