"""Each family against transformers."""

import re
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import (
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    Gemma3Config,
    Gemma3nConfig,
    Gemma4Config,
    Qwen3_5Config,
)

from engines.errors import ModelError
from engines.hf import families
from tests.engines.hf.support import (
    BACKEND,
    HfModel,
    interleaved,
    pages_of,
    random_tokens,
    reference,
    save_random,
    tiny_config,
)
from tests.support.models import greedy
from tests.support.shards import span

PIECES = (9, 7, 1, 1), (1, 2, 1, 10)  # both cross the window, in the middle of a piece


def assert_same_logits(ring, model):
    for tokens, logits in interleaved(ring, *PIECES):
        expected = model(torch.tensor([tokens]), use_cache=False).logits[0]
        torch.testing.assert_close(logits, expected, atol=1e-3 * min(1, expected.std().item()), rtol=0)


@pytest.mark.parametrize("family", sorted(families.SPLITTABLE))
def test_three_stages_give_transformers_logits(saved, family):
    model = HfModel(saved(family))
    assert not model.engine.capabilities.unsplittable
    assert_same_logits(model.ring(BACKEND, cuts=(1, 3)), reference(saved(family)))


@pytest.mark.parametrize("family", [*sorted(families.SHARING), "xglm"])
def test_other_families_say_why_they_need_one_stage_and_are_right_there(saved, family):
    model = HfModel(saved(family))
    reason = "share state" if family in families.SHARING else "not known to split"
    assert reason in model.engine.capabilities.unsplittable
    assert_same_logits(model.ring(BACKEND), reference(saved(family)))
    with pytest.raises(ValueError, match=reason):
        model.ring(BACKEND, cuts=(2,))


def test_a_scan_in_shorter_chunks_gives_the_same_logits(tmp_path):
    folder = save_random(tiny_config("mamba2", chunk_size=256), tmp_path)
    tokens = random_tokens(110)
    expected = reference(folder)(torch.tensor([tokens])).logits[0]
    torch.testing.assert_close(
        HfModel(folder).ring(BACKEND).logits(tokens, chunk=70), expected, atol=1e-3, rtol=0
    )


def test_an_unverified_model_whose_output_depends_on_the_pieces_is_refused(tmp_path):
    model = HfModel(save_random(tiny_config("bert", is_decoder=False), tmp_path))
    with pytest.raises(ModelError, match="in pieces"):
        model.ring(BACKEND)


@pytest.mark.parametrize(
    ("kind", "text", "vision"),
    [
        (Qwen3_5Config, "qwen3_5_text", {"depth": 1, "num_heads": 2, "out_hidden_size": 64}),
        (Gemma3Config, "gemma3_text", {"num_hidden_layers": 1, "num_attention_heads": 2}),
        (Gemma4Config, "gemma4_text", {"num_hidden_layers": 1, "position_embedding_size": 4}),
    ],
)
def test_a_multimodal_checkpoint_gives_its_language_model(tmp_path, kind, text, vision):
    torch.manual_seed(0)
    vision |= {"hidden_size": 16, "intermediate_size": 16}
    config = kind(text_config=tiny_config(text).to_dict(), vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    ring = HfModel(tmp_path).ring(BACKEND, cuts=() if text in families.SHARING else (1, 3))
    assert_same_logits(ring, reference(tmp_path, AutoModelForImageTextToText))


def test_gemma3n_needs_none_of_the_libraries_of_its_towers(saved, tmp_path):
    text = saved("gemma3n_text")
    Gemma3nConfig(text_config=tiny_config("gemma3n_text").to_dict()).save_pretrained(tmp_path)
    tensors = load_file(text / "model.safetensors")
    renamed = {
        re.sub(r"^model\.(language_model\.)?", "model.language_model.", k): v for k, v in tensors.items()
    }
    save_file(renamed, tmp_path / "model.safetensors")
    assert_same_logits(HfModel(tmp_path).ring(BACKEND), reference(text))


@pytest.mark.parametrize("family", sorted(families.ENCODER_DECODERS))
def test_encoder_decoders_answer_side_by_side_and_resume(saved, family):
    model = HfModel(saved(family))
    original = reference(saved(family), AutoModelForSeq2SeqLM)
    assert model.engine.capabilities.whole_prompt
    assert model.engine.capabilities.unsplittable
    ring = model.ring(BACKEND)
    prompts = [random_tokens(20), random_tokens(7, seed=1)]
    options = {"do_sample": False, "max_new_tokens": 9, "eos_token_id": None, "output_logits": True}
    runs = [original.generate(torch.tensor([p]), return_dict_in_generate=True, **options) for p in prompts]
    whole = [prompt + run.sequences[0, 1:].tolist() for prompt, run in zip(prompts, runs, strict=True)]

    def assert_step(step, fresh):
        spans = [
            span(start, len(prompt) + step - start, pages_of(slot), 1, slot, len(prompt))
            for slot, prompt in enumerate(prompts)
            for start in [0 if fresh else len(prompt) + step - 1]
        ]
        logits = ring.run([token for s in spans for token in whole[s.slot][s.position : s.end]], *spans)
        torch.testing.assert_close(logits, torch.cat([run.logits[step] for run in runs]), atol=1e-3, rtol=0)

    for step in range(4):
        assert_step(step, fresh=step == 0)
    assert_step(7, fresh=True)
    assert_step(8, fresh=False)


def real(repository):
    patterns = {"allow_patterns": ["*.json", "model.safetensors"], "ignore_patterns": ["*/*"]}
    folder = Path(snapshot_download(repository, **patterns))
    return folder, Tokenizer.from_file(str(folder / "tokenizer.json"))


def answer(ring, prompt, count):
    tokens = list(prompt)
    position = 0
    for _ in range(count):
        step = span(position, len(tokens) - position, wanted=1, prompt=len(prompt))
        tokens.append(int(ring.run(tokens[position:], step).argmax()))
        position = step.end
    return tokens[len(prompt) :]


def test_gpt2_on_two_stages_gives_transformers_tokens():
    folder, tokenizer = real("openai-community/gpt2")
    prompt = tokenizer.encode("The first computers to share one task over a network were").ids
    assert answer(HfModel(folder).ring(BACKEND, cuts=(5,)), prompt, 12) == greedy(
        reference(folder), prompt, 12
    )


def test_flan_t5_gives_transformers_tokens():
    folder, tokenizer = real("google/flan-t5-small")
    prompt = tokenizer.encode("Translate to German: The house is small, but the garden is wonderful.").ids
    original = reference(folder, AutoModelForSeq2SeqLM)
    expected = original.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=20)[0, 1:].tolist()
    assert len(expected) > 5
    assert answer(HfModel(folder).ring(BACKEND), prompt, len(expected)) == expected
