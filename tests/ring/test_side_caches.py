"""Windowed and recurrent layers on real daemons, with sequences far longer than their pools hold."""

import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.families import family_model
from tests.support.models import greedy, reference, text_of

TOKENS = 24


def repetitive_text(seed, length):
    """Its repeats bring draft tokens, of which a random model rejects most."""
    rng = random.Random(seed)
    return "".join(rng.choices(["a ring ", "passes ", "each frame ", "on. "], k=length))[:length]


@pytest.mark.parametrize("family", ["gemma4 moe", "qwen3_5"])
def test_long_chats_give_transformers_text_together_from_the_cache_and_across_a_kill(
    cluster, tmp_path, family
):
    folder = family_model(tmp_path / "model", family, max_position_embeddings=8192)
    a, b = cluster.ring(f"{folder}:f32", 2)
    oracle = reference(folder)

    def expected(prompt, count=TOKENS):
        return text_of(greedy(oracle, list(prompt.encode()), count))

    prompts = [repetitive_text(seed, 1500) for seed in range(3)]
    with ThreadPoolExecutor() as clients:
        replies = list(clients.map(lambda prompt: b.complete(prompt, TOKENS), prompts))
    assert [reply.choices[0].text for reply in replies] == [expected(prompt) for prompt in prompts]

    next_turn = prompts[0][:-3] + "And then?"
    reply = a.complete(next_turn, TOKENS)
    assert reply.usage.prompt_tokens_details.cached_tokens == 1488
    assert reply.choices[0].text == expected(next_turn)

    a.wait_covered(2)
    chunks = a.complete(prompts[1], 300, stream=True)
    text = next(chunks).choices[0].text
    b.process.kill()
    assert text + "".join(chunk.choices[0].text for chunk in chunks) == expected(prompts[1], 300)


def test_a_recurrent_model_drafts_for_another(cluster, tmp_path):
    folder = family_model(tmp_path / "model", "qwen3_5")
    draft = shutil.copytree(folder, tmp_path / "copy")
    a = cluster.start("a", "--model", f"{folder}:f32", "--draft", f"{draft}:q4")
    a.wait(lambda: "drafts for model" in a.log, "the draft")
    oracle = reference(folder)
    for prompt in ("A ring", repetitive_text(0, 100)):
        expected = text_of(greedy(oracle, list(prompt.encode()), 100))
        assert a.complete(prompt, 100).choices[0].text == expected
    assert 0 < a.deployment()["accepted"] < a.deployment()["guessed"]
