import numpy as np
import pytest
import torch
from llguidance import LLMatcher
from transformers import RepetitionPenaltyLogitsProcessor

from cluster.models.folder import Folder
from cluster.protocol.errors import InvalidRequest
from cluster.protocol.job import Biases, Job, Sampling
from cluster.ring.head.sampler import Sampler
from cluster.text.tokenizer import Tokenizer
from tests.support.models import END, VOCAB, text_of, write_tokenizer

ROWS = np.random.default_rng(0).normal(0, 2, (60, VOCAB)).astype(np.float32)
ROWS[:, :8] += 4  # so that tokens repeat


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    write_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    return Tokenizer(Folder(folder), VOCAB).for_grammars


def answer(job, vocabulary=None):
    chooser, tokens = Sampler(job, vocabulary), list(job.tokens)
    while len(tokens) < len(ROWS):
        token = chooser.token(ROWS[len(tokens)], len(tokens))
        tokens.append(token.id)
        if token.finish:
            break
    return tokens


def test_the_repetition_penalty_is_transformers():
    expected, penalise = [1, 2], RepetitionPenaltyLogitsProcessor(1.7)
    for row in torch.tensor(ROWS[2:]):
        expected.append(int(penalise(torch.tensor([expected]), row[None]).argmax()))
    assert answer(Job((1, 2), 99, (), Sampling(0, repetition_penalty=1.7))) == expected


def test_openais_penalties_count_only_the_answer_and_biases_add():
    tokens = []
    for row in ROWS[2:]:
        counts = np.bincount(tokens, minlength=VOCAB)
        tokens.append(int((row - 0.5 * (counts > 0) - 0.25 * counts + 5 * np.eye(VOCAB)[99]).argmax()))
    settings = Sampling(0, presence_penalty=0.5, frequency_penalty=0.25, biases=Biases.of({99: 5}))
    assert answer(Job((1, 2), 99, (), settings))[2:] == tokens and 99 in tokens


@pytest.mark.parametrize("penalty", [1e-300, 1e300])
def test_an_absurd_penalty_still_gives_tokens(penalty):
    assert len(answer(Job((1, 2), 99, (), Sampling(repetition_penalty=penalty)))) == len(ROWS)


def test_logprobs_are_the_models_own():
    job = Job((1, 2), 9, (), Sampling(0.3, biases=Biases.of({99: 100})), logprobs=True, alternatives=3)
    expected = torch.tensor(ROWS[0]).log_softmax(0)
    for position, chosen in [(1, 2), (2, 99)]:
        token = Sampler(job).token(ROWS[0], position)
        assert (token.id, token.logprob) == (chosen, pytest.approx(float(expected[chosen]), abs=1e-5))
        assert [other.id for other in token.alternatives] == expected.topk(3).indices.tolist()


@pytest.mark.parametrize("stop", [(END,), ()])
def test_a_grammar_is_followed_to_its_end_and_resumes_anywhere(vocabulary, stop):
    settings = Sampling(seed=5, frequency_penalty=1, repetition_penalty=1.2)
    grammar = LLMatcher.grammar_from_regex("[a-c]{9}-[0-9]{3}")
    whole = answer(Job((1,), 99, stop, settings, grammar=grammar), vocabulary)
    text = text_of(whole[1:])
    assert whole[-1] == END and set(text[:9]) <= set("abc") and text[9] == "-" and text[10:].isdigit()
    for count in range(len(whole) - 1):
        assert answer(Job(tuple(whole[: 1 + count]), 99, stop, settings, count, grammar), vocabulary) == whole


def test_a_broken_grammar_is_the_requests_fault(vocabulary):
    with pytest.raises(InvalidRequest, match="the grammar can't be followed"):
        Sampler(Job((1,), 9, (), Sampling(), grammar="start: missing"), vocabulary)


@pytest.mark.parametrize("answered", range(5))
def test_min_tokens_counts_the_tokens_of_an_earlier_attempt(answered):
    logits = np.array([0, 1, 2], np.float32)
    job = Job((0, 0, *[1] * answered), 9, (2, 99), Sampling(temperature=0), answered=answered, min_tokens=4)
    sampler = Sampler(job)
    tokens = [sampler.token(logits, position) for position in range(len(job.tokens), 7)]
    assert [(token.id, token.finish) for token in tokens] == [(1, "")] * (4 - answered) + [(2, "stop")]
