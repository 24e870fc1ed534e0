"""The sampler's steps together: their order, the mask and the alternatives."""

import numpy as np
import pytest
import torch
import transformers

from cluster.protocol.job import Biases, Job, Sampling
from cluster.ring.head.draw import noise
from cluster.ring.head.sampler import Sampler, _apply_mask

VOCABULARY = 2500


def test_biases_penalties_and_filters_come_in_the_order_of_transformers_generate():
    fields = {"temperature": 1.4, "top_k": 12, "top_p": 0.8, "min_p": 0.2, "repetition_penalty": 1.6}
    biases = {3: 2.5, 5: -1.5}
    config = transformers.GenerationConfig(
        do_sample=True, sequence_bias=[[[token], amount] for token, amount in biases.items()], **fields
    )
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=0, n_embd=1, n_head=1))
    processors = model._get_logits_processor(config, input_ids_seq_length=2, device="cpu")
    tokens = [1, 2]
    settings = Sampling(biases=Biases.of(biases), **fields)
    sampler = Sampler(Job(tuple(tokens), 999, (), settings))

    rows = np.random.default_rng(0).normal(0, 1, (200, VOCABULARY)).astype(np.float32)
    rows[:, :8] += 4  # so that tokens repeat
    for row in rows:
        probabilities = processors(torch.tensor([tokens]), torch.tensor(row[None])).softmax(1)[0].numpy()
        expected = (probabilities / noise(0, len(tokens), np.arange(VOCABULARY))).argmax()
        tokens.append(sampler.token(row, len(tokens)).id)
        assert tokens[-1] == expected


@pytest.mark.parametrize("mask_bytes", [4, 125, 126, 128])
def test_a_mask_bans_exactly_the_tokens_without_a_bit(mask_bytes):
    random = np.random.default_rng(0)
    logits = random.choice(np.array([1.5, -2, 0, np.inf, -np.inf, np.nan], np.float32), 1003)
    mask = random.bytes(mask_bytes)
    bits = int.from_bytes(mask, "little")
    expected = [logit if bits >> token & 1 else -np.inf for token, logit in enumerate(logits)]
    _apply_mask(logits, mask)
    np.testing.assert_array_equal(logits, expected)


@pytest.mark.parametrize("count", [1, 5, 20])
def test_equal_alternatives_come_by_id_so_the_greedy_token_is_first(count):
    job = Job((1,), 9, (), Sampling(0), logprobs=True, alternatives=count)
    for row in np.random.default_rng(0).normal(0, 1, (20, VOCABULARY)).round().astype(np.float32):
        token = Sampler(job).token(row, 1)
        expected = sorted(range(VOCABULARY), key=(-row).tolist().__getitem__)[:count]
        assert [other.id for other in token.alternatives] == expected
        assert token.id == expected[0]
