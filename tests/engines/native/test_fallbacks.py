"""A shard whose layers lie on two backends, because its device's own lacks a kernel for some of them."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from engines.adapters.peft import Peft
from engines.backends.fallback import Fallback
from engines.backends.tensors import to_hidden_states
from engines.batch import Batch, ImageRows, LoraWeight
from engines.interface import layer_part
from engines.native import engine as native_engine
from engines.native.fallbacks import find_fallbacks
from engines.offload.cache import ExpertCache
from engines.precision import AS_STORED, GgufType, Precision
from engines.select import open_model
from tests.support.adapters import random_adapter
from tests.support.backends import opened
from tests.support.conformance import F32, ORACLE, ROUNDED, assert_rows_close, noise
from tests.support.families import family_model
from tests.support.ggml_rows import write_random_gguf
from tests.support.models import VOCAB, tiny_llama
from tests.support.shards import Folder, Model, Ring, core_backend, load_shard, span

TOKENS = random.Random(0).choices(range(VOCAB), k=40)


@pytest.fixture(params=["torch", "mlx"])
def own(request):
    """A backend whose values the C core can't read."""
    if request.param == "torch":
        return ORACLE
    pytest.importorskip("mlx.core")
    return opened("mlx", "cpu")


@pytest.fixture
def move_to_core(monkeypatch):
    """Has those parts fall back, whatever their formats."""

    def move(*parts):
        fallbacks = dict.fromkeys(parts, Fallback(core_backend(), frozenset()))
        monkeypatch.setattr(native_engine, "find_fallbacks", lambda *_: fallbacks)

    return move


def answer(ring, mix=()):
    """A chunk with no logit rows, one with a few, and a step of two sequences."""
    frames = [
        [span(0, 20, wanted=0)],
        [span(20, 9, wanted=2), span(0, 5, [9], wanted=1, slot=1)],
        [span(29, 1), span(5, 1, [9], slot=1)],
    ]
    results = []
    for spans in frames:
        rows = sum(each.count for each in spans)
        results.append(ring.run(TOKENS[:rows], replace(spans[0], mix=mix), *spans[1:]))
    return results


@pytest.mark.parametrize("parts", [["layer-1"], ["head"], ["layer-0", "layer-2", "layer-3"]])
@pytest.mark.parametrize("family", ["gemma4 inputs alone", "qwen3_5"])
def test_any_parts_may_fall_back(own, move_to_core, tmp_path, family, parts):
    model = Model(family_model(tmp_path, family), Precision.F32)
    expected = answer(model.ring(ORACLE))
    move_to_core(*parts)
    for cuts in ([], [2]):
        assert_rows_close(answer(model.ring(own, cuts=cuts)), expected, 4 * F32)


def test_layers_that_share_state_fall_back_together(own, tmp_path, monkeypatch):
    """The layers behind the last that writes see only the logit rows, and so must the backend that runs them."""
    model = Model(family_model(tmp_path, "gemma4"), Precision.F32)
    expected = answer(model.ring(ORACLE))
    engine = model.engine
    owners = [layer.state_owner for layer in engine.config.layers]
    weights_of = engine._weights

    def with_one_other_format(part):
        weights = dict(weights_of(part, Precision.F32))
        if part == layer_part(engine.layers - 1):
            weights["qkv.0"] = replace(weights["qkv.0"], form=GgufType.IQ1_S)
        return weights

    core = core_backend()
    lacking = SimpleNamespace(supports=lambda form: form is Precision.F32, fallback=lambda: core)
    found = find_fallbacks(engine.config, with_one_other_format, lacking)
    sharing = [layer_part(index) for index, owner in enumerate(owners) if owner == owners[-1]]
    assert 1 < len(sharing) < engine.layers
    assert found == dict.fromkeys(sharing, Fallback(core, frozenset([GgufType.IQ1_S])))
    monkeypatch.setattr(native_engine, "find_fallbacks", lambda *_: found)
    assert_rows_close(answer(model.ring(own)), expected, 4 * F32)


def test_an_adapter_reaches_the_layers_on_both(own, move_to_core, tmp_path):
    folder = family_model(tmp_path, "llama")
    model = Model(folder, Precision.F32)
    peft = Peft(Folder(random_adapter(folder, tmp_path / "adapter", 1)))

    def adapted(backend):
        ring = model.ring(backend)
        adapters = ring[0].adapters
        adapters.hold("it", adapters.prepare((layer, peft.part(layer)) for layer in peft.layers))
        return answer(ring, (LoraWeight("it", 0.7),))

    expected = adapted(ORACLE)
    move_to_core("layer-1", layer_part(model.engine.layers - 1))
    assert_rows_close(adapted(own), expected, 4 * F32)


def test_an_images_features_are_added_on_both(own, move_to_core, tmp_path):
    model = Model(family_model(tmp_path, "llama"), Precision.F32)
    embeddings, *additions = (to_hidden_states(noise(3, 64, seed=seed)) for seed in range(3))
    batch = Batch((span(0, 6),), ImageRows((1, 2, 3), embeddings, tuple(additions)))

    def logits(backend):
        (shard,) = model.ring(backend)
        return [torch.from_numpy(shard.logits(shard.forward(TOKENS[:6], batch)))]

    expected = logits(ORACLE)
    move_to_core("layer-1")
    assert_rows_close(logits(own), expected, 4 * F32)


def test_offloaded_experts_on_both_share_one_cache(own, move_to_core, tmp_path):
    model = Model(family_model(tmp_path, "mixtral"), Precision.F32)
    engine = model.engine
    expected = answer(model.ring(ORACLE))
    move_to_core("layer-1")
    cache = ExpertCache(engine.footprint(Precision.F32, 64, own.name).least_cache)
    shard = load_shard(engine, range(engine.layers), model.part, Precision.F32, 64, own, cache)
    assert_rows_close(answer(Ring([shard])), expected, 4 * F32)
    assert cache.misses


def test_mlx_leaves_a_ggufs_two_bit_layers_to_the_core(tmp_path):
    pytest.importorskip("mlx.core")
    folder = tiny_llama(tmp_path / "model", hidden_size=256, intermediate_size=256, num_hidden_layers=3)
    (tmp_path / "gguf").mkdir()
    path = tmp_path / "gguf/model.gguf"
    write_random_gguf(folder, path, lambda name: "Q2_K" if name.startswith("blk.1.ffn_up") else "Q8_0")
    model = Model(None, AS_STORED, open_model("model", Folder(path.parent)).engine)
    mlx = opened("mlx", "cpu")
    fallbacks = model.engine.fallbacks(AS_STORED, mlx)
    assert fallbacks == {"layer-1": Fallback(mlx.fallback(), frozenset([GgufType.Q2_K]))}
    (shard,) = ring = model.ring(mlx)
    assert [ops.backend for ops in shard.layer_ops.values()] == ["mlx", "core", "mlx"]
    assert_rows_close(answer(ring), answer(model.ring(ORACLE)), ROUNDED)
