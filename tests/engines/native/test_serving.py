"""What the scheduler does to a shard, for each family: none of it may change a bit of the logits."""

import random

import pytest
import torch

from engines.kv_pools import PAGES_PER_CELL, KvPools
from engines.offload.cache import ExpertCache
from engines.precision import Precision
from tests.support.families import family_model
from tests.support.models import VOCAB
from tests.support.shards import Model, Ring, core_backend, load_shard, oracle_backend, span

TOKENS = random.Random(0).choices(range(VOCAB), k=90)
PAGES = [5, 1, 7, 2, 9, 3]
SNAPSHOT = 8  # these two are cells, for recurrent layers
BEFORE_THE_DRAFT = 9


@pytest.fixture(
    scope="module",
    params=[
        "ministral",
        "ministral3",
        "gpt_oss clamped",
        "glm4_moe",
        "glm4_moe_lite",
        "deepseek_v3",
        "gemma4",
        "gemma4 moe",
        "qwen3_5 odd sizes",
        "qwen3_5_moe",
        "qwen3_next",
    ],
)
def folder(request, tmp_path_factory):
    return family_model(tmp_path_factory.mktemp("model"), request.param)


def cuts_of(model, *cuts):
    """Those cuts or, for one that would part layers that share state, the last that doesn't."""
    return sorted({min(cut, model.engine.config.cuts[-1]) for cut in cuts})


@pytest.mark.parametrize(
    ("precision", "q8_kv"), [(Precision.F32, False), (Precision.Q4, False), (Precision.Q4, True)]
)
def test_chunks_batches_a_cache_hit_and_a_rejected_draft_give_the_same_bits(folder, precision, q8_kv):
    model = Model(folder, precision)
    whole = model.ring(core_backend(), pages=8, q8_kv=q8_kv).logits(TOKENS)
    ring = model.ring(core_backend(2), cuts=cuts_of(model, 1, 3), pages=16, q8_kv=q8_kv)

    assert not len(ring.run(TOKENS[:37], span(0, 37, PAGES, wanted=0)))
    with_a_snapshot = span(37, 33, PAGES, wanted=2, saves=[(48, SNAPSHOT)])
    with_another = ring.run([7] * 9 + TOKENS[37:70], span(0, 9, [0], wanted=0, slot=2), with_a_snapshot)
    assert torch.equal(with_another, whole[68:70])
    wrong_draft = span(70, 4, PAGES, saves=[(71, BEFORE_THE_DRAFT)])
    assert torch.equal(ring.run([TOKENS[70], 1, 2, 3], wrong_draft)[0], whole[70])
    from_the_cache = span(48, 30, [*PAGES[:3], 11, 12], wanted=1, slot=1, source=SNAPSHOT)
    both = ring.run([TOKENS[71], *TOKENS[48:78]], span(71, 1, PAGES, source=BEFORE_THE_DRAFT), from_the_cache)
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
        pools = KvPools(PAGES_PER_CELL)
        on_core = getattr(model.engine.new_state(index, precision, pools, core_backend()), "nbytes", 0)
        on_torch = getattr(model.engine.new_state(index, precision, pools, oracle_backend()), "nbytes", 0)
        assert on_core >= on_torch
        # A page's share of a cell is rounded up to a byte.
        assert 0 <= layer.state + pools.pages * layer.page - on_core < pools.pages
        if layer.state:
            assert layer.q8_page == layer.page
        elif layer.page:
            in_q8 = model.engine.new_state(index, precision, KvPools(pools.pages, q8=True), core_backend())
            assert pools.pages * layer.q8_page == in_q8.nbytes < 0.6 * on_core


def test_experts_behind_a_small_cache_give_the_same_bits(folder):
    model = Model(folder, Precision.Q4)
    footprint = model.engine.footprint(Precision.Q4, 128, "core")
    cache = ExpertCache(footprint.least_cache)
    shard = load_shard(
        model.engine, range(model.engine.layers), model.part, Precision.Q4, 8, core_backend(), cache
    )
    assert torch.equal(Ring([shard]).logits(TOKENS, chunk=40), model.ring(core_backend()).logits(TOKENS))
    assert bool(cache.misses) == any(layer.experts for layer in footprint.layers)


@pytest.mark.parametrize("backend", [core_backend, oracle_backend])
def test_a_stale_frame_that_reads_a_cell_of_nans_harms_no_other_sequence(tmp_path, backend):
    ring = Model(family_model(tmp_path, "qwen3_5_moe"), Precision.Q4).ring(backend())
    expected = ring.logits(TOKENS[:9])
    ring[0].states[0][1] = float("nan")
    both = ring.run(TOKENS[:12], span(0, 9), span(5, 3, [1], slot=1))
    torch.testing.assert_close(both[:9], expected, atol=1e-4, rtol=0)


def test_latent_attention_keeps_only_the_latent_and_the_rotated_key(tmp_path):
    folder = family_model(tmp_path, "glm4_moe_lite", kv_lora_rank=512, qk_rope_head_dim=64)
    layers = Model(folder, Precision.Q4).engine.footprint(Precision.Q4, 128, "core").layers
    assert {layer.page for layer in layers} == {16 * (512 + 64) * 2}
