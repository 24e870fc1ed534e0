"""The native engine against transformers, and against itself."""

import random

import pytest
import torch
from tokenizers import Tokenizer

from engines.backends.devices import open_backend
from engines.batch import Batch, Span
from engines.buffers import HiddenStates
from engines.errors import ModelError
from engines.interface import shard_parts
from engines.kv_pools import KvPools, StateKind
from engines.precision import Precision
from tests.support.families import family_model
from tests.support.models import VOCAB, random_model, reference, save, tiny_config
from tests.support.shards import Model, Ring, core_backend, oracle_backend, span

TOKENS = random.Random(0).choices(range(VOCAB), k=100)


def expected_logits(folder, tokens=TOKENS):
    return reference(folder)(torch.tensor([tokens])).logits[0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_16_bit_checkpoint_in_several_files(tmp_path, dtype):
    folder = save(random_model(tiny_config()).to(dtype), tmp_path, max_shard_size="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    logits = Model(folder, Precision.F32).ring(core_backend()).logits(TOKENS)
    torch.testing.assert_close(logits, expected_logits(folder), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("precision", "divergence"), list(zip(Precision, [1e-6, 1e-4, 0.01, 0.5], strict=True))
)
def test_a_real_model_is_near_transformers_and_the_same_in_every_split(smol, precision, divergence):
    text = (
        "A ring passes each frame from one stage to the next, and the last stage sends it back to the head."
    )
    tokens = Tokenizer.from_file(str(smol / "tokenizer.json")).encode(text).ids
    model = Model(smol, precision)
    whole = model.ring(core_backend(2)).logits(tokens)
    ours = whole.log_softmax(1)
    theirs = expected_logits(smol, tokens).log_softmax(1)
    assert (theirs.exp() * (theirs - ours)).sum(1).mean() < divergence
    for cuts in [*([cut] for cut in range(1, 30, 4)), [10, 20], [1, 29], range(1, 30)]:
        assert torch.equal(
            model.ring(core_backend(), core_backend(2), cuts=cuts).logits(tokens, chunk=13), whole
        )


@pytest.mark.parametrize("precision", Precision)
def test_logits_are_the_same_bits_in_any_split_chunk_or_batch(tiny, open_core, precision):
    model = Model(tiny, precision)
    whole = model.ring(open_core(), pages=16).logits(TOKENS[:40])
    assert torch.equal(model.ring(open_core(3), cuts=[1, 2], pages=16).logits(TOKENS[:40], chunk=7), whole)
    spans = span(0, 9, [9], wanted=0), span(0, 40, [3, 1, 2], wanted=2), span(0, 1, [5], wanted=0)
    assert torch.equal(model.ring(open_core(), pages=16).run([7] * 9 + TOKENS[:40] + [8], *spans), whole[-2:])


@pytest.mark.parametrize("precision", Precision)
def test_every_vector_instruction_set_gives_the_same_bits(tiny, open_core, precision):
    model = Model(tiny, precision)
    backend = open_core()
    logits = model.ring(backend, pages=8).logits(TOKENS)
    fastest = model.ring(core_backend()).logits(TOKENS)
    if "portable" in (backend.kernels, core_backend().kernels):  # it may lack a fused multiply-add
        assert (logits - fastest).norm() < 0.05 * fastest.norm()
    else:
        assert torch.equal(logits, fastest)


@pytest.mark.parametrize("precision", Precision)
def test_the_footprint_is_the_stored_size(tiny, precision):
    model = Model(tiny, precision)
    footprint = model.engine.footprint(precision, 128, "core")
    assert footprint.layers[2].weights == sum(tensor.nbytes for tensor in model.part("layer-2").values())
    assert footprint.head == sum(tensor.nbytes for tensor in model.part("head").values())
    assert footprint.layers[0].page * 5 == model.ring(core_backend(), pages=5)[0].states[0].nbytes


@pytest.mark.parametrize(
    "bad",
    [
        span(0, 2, [64]),
        span(0, 2, [-1]),
        span(16, 2, [0]),
        span(0, 2, wanted=3),
        span(0, 3),
        Span(0, -1, 2, span(0, 1).pages, 0),
    ],
)
def test_a_malformed_batch_never_reaches_the_kernels(tiny, bad):
    with pytest.raises(ValueError, match=r"span|hidden"):
        Model(tiny, Precision.Q8).ring(core_backend())[0].forward(
            HiddenStates("f32", 64, bytes(2 * 64 * 4)), Batch((bad,))
        )


@pytest.mark.parametrize("kernels", ["auto", "torch", "oracle"])
@pytest.mark.parametrize("pages", [[64, 0, 1], [0, -1, 1]])
def test_a_bad_page_early_in_a_sequence_is_refused_by_attention(tiny, kernels, pages):
    backend = oracle_backend() if kernels == "oracle" else open_backend("cpu", 1, kernels)
    with pytest.raises(ValueError, match="a span names a page outside the pool"):
        Model(tiny, Precision.Q8).ring(backend).run([1], span(40, 1, pages))


@pytest.mark.parametrize("backend", [core_backend, oracle_backend])
@pytest.mark.parametrize("tokens", [[VOCAB], [-1], [1, 2], []])
def test_tokens_that_do_not_fit_are_refused(tiny, backend, tokens):
    with pytest.raises(ValueError, match="token"):
        Model(tiny, Precision.Q8).ring(backend()).run(tokens, span(0, 1))


def test_parts_and_states_carry_on_in_shards_with_other_neighbours(tiny):
    model = Model(tiny, Precision.Q4)
    engine = model.engine
    backend = core_backend()
    parts = {
        name: engine.load_part(name, model.part(name), Precision.Q4, backend)
        for name in shard_parts(range(4))
    }
    states = {layer: engine.new_state(layer, Precision.Q4, KvPools(8), backend) for layer in range(4)}

    def ring(*ranges):
        return Ring(engine.shard(layers, parts, states, Precision.Q4, 8, backend) for layers in ranges)

    first = ring(range(1), range(1, 4)).run(TOKENS[:30], span(0, 30))
    second = ring(range(3), range(3, 4)).run(TOKENS[30:], span(30, 70))
    assert torch.equal(torch.cat([first, second]), model.ring(backend).logits(TOKENS))


def test_a_format_that_the_backend_lacks_is_refused(tiny, monkeypatch):
    backend = core_backend()
    monkeypatch.setattr(backend, "supports", lambda form: form is not Precision.Q4)
    with pytest.raises(ModelError, match="no kernel for q4"):
        Model(tiny, Precision.Q4).ring(backend)


def test_each_layer_has_its_own_cost(tmp_path):
    model = Model(family_model(tmp_path, "qwen3_moe mixed"), Precision.Q8)
    layers = model.engine.footprint(Precision.Q8, 16, "core").layers
    assert [bool(layer.experts) for layer in layers] == [True, False, True, True]
    for index, layer in enumerate(layers):
        part = model.part(f"layer-{index}")
        assert layer.weights == sum(tensor.nbytes for tensor in part.values())
        if layer.experts:
            assert layer.experts == part["gate_up.0"].nbytes + part["down.0"].nbytes
            assert layer.weights - layer.experts < layer.read < layer.weights
        else:
            assert layer.read == layer.weights


def test_a_windowed_layer_is_counted_with_all_the_kv_that_it_holds(tmp_path):
    model = Model(family_model(tmp_path, "gemma2"), Precision.Q8)
    kinds = [layer.mixer.state_kind for layer in model.engine.config.layers]
    assert kinds == [StateKind.WINDOWED, StateKind.PAGED] * 2
    (shard,) = model.ring(core_backend(), pages=7)
    for index, layer in enumerate(model.engine.footprint(Precision.Q8, 16, "core").layers):
        assert 7 * layer.page + layer.state == shard.states[index].nbytes
