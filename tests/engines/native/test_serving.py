"""What the scheduler does to a shard, for each family: none of it may change a bit of the logits."""

import random

import pytest
import torch

from engines.kv_pools import KvPools
from engines.offload.cache import ExpertCache
from engines.precision import Precision
from tests.support.families import family_model
from tests.support.models import VOCAB
from tests.support.shards import Model, Ring, core_backend, load_shard, oracle_backend, span

TOKENS = random.Random(0).choices(range(VOCAB), k=90)
PAGES = [5, 1, 7, 2, 9, 3]


@pytest.fixture(
    scope="module",
    params=["ministral", "ministral3", "gpt_oss clamped", "glm4_moe", "deepseek_v3", "gemma4", "gemma4 moe"],
)
def folder(request, tmp_path_factory):
    return family_model(tmp_path_factory.mktemp("model"), request.param)


def cuts_of(model, *cuts):
    return () if model.engine.capabilities.unsplittable else cuts


@pytest.mark.parametrize("precision", [Precision.F32, Precision.Q4])
def test_chunks_batches_a_cache_hit_and_a_rejected_draft_give_the_same_bits(folder, precision):
    model = Model(folder, precision)
    whole = model.ring(core_backend(), pages=8).logits(TOKENS)
    ring = model.ring(core_backend(2), cuts=cuts_of(model, 1, 3), pages=16)

    assert not len(ring.run(TOKENS[:37], span(0, 37, PAGES, wanted=0)))
    with_another = ring.run([7] * 9 + TOKENS[37:70], span(0, 9, [0], wanted=0), span(37, 33, PAGES, wanted=2))
    assert torch.equal(with_another, whole[68:70])
    assert torch.equal(ring.run([TOKENS[70], 1, 2, 3], span(70, 4, PAGES))[0], whole[70])  # a wrong draft
    from_the_cache = span(48, 30, [*PAGES[:3], 11, 12], wanted=1, slot=1)
    both = ring.run([TOKENS[71], *TOKENS[48:78]], span(71, 1, PAGES), from_the_cache)
    assert torch.equal(both, whole[[71, 77]])


def test_every_vector_instruction_set_gives_the_same_bits(folder, open_core):
    model = Model(folder, Precision.F32)
    backend = open_core()
    logits = model.ring(backend, pages=8).logits(TOKENS[:70])
    fastest = model.ring(core_backend(), pages=8).logits(TOKENS[:70])
    tolerance = 1e-4 if "portable" in (backend.kernels, core_backend().kernels) else 0
    torch.testing.assert_close(logits, fastest, atol=tolerance, rtol=0)


@pytest.mark.parametrize("precision", [Precision.F32, Precision.Q4])
def test_the_footprint_is_what_is_stored_and_allocated(folder, precision):
    model = Model(folder, precision)
    footprint = model.engine.footprint(precision, 128, "core")
    assert footprint.head == sum(tensor.nbytes for tensor in model.part("head").values())
    for index, layer in enumerate(footprint.layers):
        assert layer.weights == sum(tensor.nbytes for tensor in model.part(f"layer-{index}").values())
        on_core = model.engine.new_state(index, precision, KvPools(5), core_backend())
        on_torch = model.engine.new_state(index, precision, KvPools(5), oracle_backend())
        assert 5 * layer.page == getattr(on_core, "nbytes", 0) >= getattr(on_torch, "nbytes", 0)


def test_experts_behind_a_small_cache_give_the_same_bits(folder):
    model = Model(folder, Precision.Q4)
    footprint = model.engine.footprint(Precision.Q4, 128, "core")
    cache = ExpertCache(footprint.least_cache)
    shard = load_shard(
        model.engine, range(model.engine.layers), model.part, Precision.Q4, 8, core_backend(), cache
    )
    assert torch.equal(Ring([shard]).logits(TOKENS, chunk=40), model.ring(core_backend()).logits(TOKENS))
    assert bool(cache.misses) == any(layer.experts for layer in footprint.layers)


def test_latent_attention_keeps_only_the_latent_and_the_rotated_key(tmp_path):
    folder = family_model(tmp_path, "glm4_moe_lite", kv_lora_rank=512, qk_rope_head_dim=64)
    layers = Model(folder, Precision.Q4).engine.footprint(Precision.Q4, 128, "core").layers
    assert {layer.page for layer in layers} == {16 * (512 + 64) * 2}
