"""Every backend's mixtures of experts: whole, and one expert at a time."""

import numpy as np
import pytest
import torch

from engines.backends.ops import Clamp, ExpertVectors, Mixture
from engines.backends.routing import ExpertRunner
from engines.precision import FORMATS, Precision
from tests.support.conformance import assert_conforms, get, noise, put, put_copy, random_matrix, require

WIDTH = 50
CHOICE_BIAS = noise(12, seed=2).numpy() / 4 - 1
SCALES = 1 + noise(12, seed=3).numpy() / 3
BIASES = {"gate_up_bias": noise(12, 80).numpy(), "down_bias": noise(12, WIDTH).numpy()}
MIXTURES = {
    "softmax": (Mixture(12, 3, 40, False), ExpertVectors()),
    "normalized": (Mixture(5, 2, 20, True), ExpertVectors()),
    "one chosen": (Mixture(3, 1, 32, False), ExpertVectors()),
    "all chosen": (Mixture(3, 3, 32, True), ExpertVectors()),
    "gelu scaled": (Mixture(12, 3, 40, True, gelu=True), ExpertVectors(scales=SCALES)),
    "clamped biases": (Mixture(12, 4, 40, True, clamp=Clamp(1.5, 1.702)), ExpertVectors(**BIASES)),
    "sigmoid": (Mixture(12, 2, 40, False, sigmoid=True), ExpertVectors()),
    "sigmoid biased": (Mixture(12, 3, 40, True, sigmoid=True), ExpertVectors(CHOICE_BIAS, SCALES)),
    "sigmoid groups": (
        Mixture(12, 3, 40, True, sigmoid=True, groups=4, chosen_groups=2),
        ExpertVectors(CHOICE_BIAS, SCALES, **BIASES),
    ),
}


def stacks(mixture, forms, width):
    gate_up = random_matrix(forms[0], 2 * mixture.mlp_width, width, mixture.experts)
    return gate_up, random_matrix(forms[1], width, mixture.mlp_width, mixture.experts, seed=1)


def frames(mixture, width):
    """The logits are exact in bf16 and have no ties, so that rounding can't change a choice."""
    for seed, rows in enumerate([1, 1, 5, 5, 37]):
        ranks = noise(rows, mixture.experts, seed=seed + 20).argsort(dim=1)
        yield noise(rows, width, seed=seed), (ranks - mixture.experts // 2) / 4


def whole(ops, exact, mixture, vectors, forms, width):
    experts = ops.experts(mixture, *stacks(mixture, forms, width), vectors)
    return [
        get(ops, experts(put(ops, x, exact), put_copy(ops, logits, exact)))
        for x, logits in frames(mixture, width)
    ]


@pytest.mark.parametrize("form", [Precision.F32, Precision.Q8])
@pytest.mark.parametrize("kind", MIXTURES)
def test_each_kind(backend, kind, form):
    require(backend, form)
    assert_conforms(backend, whole, *MIXTURES[kind], (form, form), WIDTH, exact=form is Precision.F32)


@pytest.mark.parametrize("form", [form for form in FORMATS if form is not Precision.F32])
def test_each_format(backend, form):
    """A GGUF's two stacks often differ in type. The slack is for ggml, which rounds 256 activations with one scale."""
    forms = (form, Precision.Q8)
    require(backend, *forms)
    assert_conforms(
        backend, whole, Mixture(3, 2, 32, True), MIXTURES["softmax"][1], forms, 256, exact=False, slack=1.5
    )


def routed(ops, exact, mixture, vectors):
    """Gives each expert's weight in each row, since the order of a row's choices is the backend's own."""
    results = []
    for _, logits in frames(mixture, WIDTH):
        choices, weights = ops.route(mixture, put(ops, logits, exact), vectors)
        indices = torch.from_numpy(np.array(choices, np.int64))
        results.append(torch.zeros(logits.shape).scatter(1, indices, get(ops, weights)))
    return results


@pytest.mark.parametrize("kind", MIXTURES)
def test_route(backend, kind):
    assert_conforms(backend, routed, *MIXTURES[kind])


def one_at_a_time(ops, exact, mixture, vectors):
    form = Precision.F32 if exact else Precision.Q8
    gate_up, down = stacks(mixture, (form, form), WIDTH)
    pairs = zip(
        gate_up.unstack(mixture.experts, 2 * mixture.mlp_width),
        down.unstack(mixture.experts, WIDTH),
        strict=True,
    )
    loaded = [[ops.expert_linear(matrix) for matrix in pair] for pair in pairs]
    runner = ExpertRunner(ops, mixture, vectors)
    results = []
    for x, logits in frames(mixture, WIDTH):
        choices, weights = ops.route(mixture, put(ops, logits, exact), vectors)
        outputs = runner.run(put(ops, x, exact), choices, loaded.__getitem__)
        results.append(get(ops, ops.mix(outputs, weights)))
    return results


@pytest.mark.parametrize("kind", ["normalized", "gelu scaled", "clamped biases", "sigmoid groups"])
def test_one_expert_at_a_time(backend, kind, exact):
    assert_conforms(backend, one_at_a_time, *MIXTURES[kind], exact=exact)
