"""Shards with adapters give PEFT's logits, and a row's bits don't depend on its batch."""

import random
from dataclasses import replace

import pytest
import torch

from engines.adapters.peft import Peft, Shape
from engines.backends.torch.backend import TorchBackend
from engines.backends.torch.device_ops import DeviceOps
from engines.batch import LoraWeight
from engines.errors import ModelError
from engines.precision import Precision
from engines.select import open_model
from tests.support.adapters import adapted, edit_config, one_thread, random_adapter  # noqa: F401
from tests.support.families import family_model
from tests.support.gguf_layouts import write_family_gguf
from tests.support.ggufs import write_gguf
from tests.support.models import reference
from tests.support.shards import (
    Folder,
    Model,
    Ring,
    convert_whole,
    core_backend,
    load_shard,
    oracle_backend,
    span,
)

CPU = torch.device("cpu")
TOKENS = list(b"Adapters are never merged into the base.")
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def with_adapters(ring, **folders):
    for key, folder in folders.items():
        peft = Peft(Folder(folder))
        for shard in ring:
            parts = [(layer, peft.part(layer)) for layer in peft.layers if layer in shard.layers]
            shard.adapters.hold(key, shard.adapters.prepare(parts))
    return ring


def logits(ring, tokens=TOKENS, **weights):
    mix = tuple(LoraWeight(*item) for item in weights.items())
    return ring.run(tokens, replace(span(0, len(tokens)), mix=mix))


def logits_of(model):
    return model(torch.tensor([TOKENS])).logits[0]


def check(base, adapter):
    expected = logits_of(adapted(base, adapter))
    assert (expected - logits_of(reference(base))).abs().max() > 0.05
    ring = with_adapters(
        Model(base, Precision.F32).ring(core_backend(), oracle_backend(), cuts=[1, 2, 3]), it=adapter
    )
    torch.testing.assert_close(logits(ring, it=1), expected, atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def three(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return {
        "wide": random_adapter(tiny, folder / "wide", 1, r=19, lora_alpha=30),
        "narrow": random_adapter(tiny, folder / "narrow", 2, r=3, target_modules=["v_proj", "up_proj"]),
        "upper": random_adapter(tiny, folder / "upper", 3, target_modules=ATTENTION, layers_to_transform=[3]),
    }


@pytest.mark.filterwarnings("ignore:.*keys did not match")
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"r": 5, "lora_alpha": 3, "use_rslora": True, "target_modules": ["k_proj", "up_proj"]},
        {  # the first key that matches wins, and a key must match from a dot
            "rank_pattern": {"layers.1.mlp.down_proj": 2, "[qv]_proj": 17, "proj": 3},
            "alpha_pattern": {r"^model.layers.[02].self_attn.q_proj": 1, "q_proj": 40, "_proj": 99},
            "use_rslora": True,
        },
        {
            "target_modules": ["q_proj", "down_proj"],
            "layers_to_transform": [0, 3],
            "layers_pattern": "layers",
        },
        {"target_modules": r".*\.[12]\..*_proj", "exclude_modules": ["gate_proj"]},
    ],
)
def test_each_setting_gives_pefts_logits(tiny, tmp_path, settings):
    check(tiny, random_adapter(tiny, tmp_path, **settings))


@pytest.mark.filterwarnings("ignore:.*adapter keys")
@pytest.mark.parametrize(
    "changes",
    [
        {"layers_to_transform": 2},
        {"target_modules": ["v_proj", "model.layers.0.self_attn.q_proj"], "layers_to_transform": [1]},
        {"exclude_modules": r".*\.[01]\..*"},
    ],
)
def test_weights_that_the_config_does_not_target_are_passed_over_as_by_peft(tiny, tmp_path, changes):
    check(tiny, edit_config(random_adapter(tiny, tmp_path, target_modules=ATTENTION), **changes))


@pytest.mark.parametrize(
    ("family", "inputs"), [("qwen3_5", ["qkv", "z", "b", "a"]), ("qwen3_next", ["qkvz", "ba"])]
)
def test_a_delta_net_and_gated_attention(tmp_path, family, inputs):
    base = family_model(tmp_path / "base", family)
    modules = [*ATTENTION, "out_proj", *(f"in_proj_{name}" for name in inputs)]
    check(base, random_adapter(base, tmp_path / "adapter", target_modules=modules))


def test_a_delta_net_whose_heads_a_gguf_has_reordered_takes_no_adapter(tmp_path):
    (tmp_path / "gguf").mkdir()
    write_family_gguf(family_model(tmp_path / "base", "qwen3_5"), tmp_path / "gguf/model.gguf")
    engine = open_model("model", Folder(tmp_path / "gguf")).engine
    with pytest.raises(ModelError, match=r"has no linear_attn\.out_proj"):
        engine.lora_bytes(0, {"linear_attn.out_proj": Shape(4, 64, 6 * 48)})


@pytest.mark.parametrize(
    "family", ["phi3", "qwen2", "qwen3", "gemma2", "granite", "llama odd sizes", "mixtral"]
)
def test_each_family_gives_pefts_logits(tmp_path, family):
    base = family_model(tmp_path / "base", family)
    check(
        base,
        random_adapter(
            base, tmp_path / "it", **({"target_modules": ATTENTION} if family == "mixtral" else {})
        ),
    )


@pytest.mark.parametrize(
    "backend",
    [core_backend(), oracle_backend(), TorchBackend(DeviceOps(CPU))],
    ids=["core", "torch", "device"],
)
def test_a_mix_is_pefts_cat_merge(tiny, three, backend):
    ring = with_adapters(Model(tiny, Precision.F32).ring(backend, cuts=[2]), **three)
    expected = logits_of(adapted(tiny, *three.values(), weights=[0.5, 0.3, 0.2]))
    torch.testing.assert_close(logits(ring, wide=0.5, narrow=0.3, upper=0.2), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("precision", [Precision.BF16, Precision.Q8])
@pytest.mark.parametrize("backend", [core_backend(), TorchBackend(DeviceOps(CPU))], ids=["core", "device"])
def test_other_precisions_stay_close(tiny, three, backend, precision):
    ring = with_adapters(Model(tiny, precision).ring(backend), **three)
    expected = logits_of(adapted(tiny, three["wide"]))
    assert (logits(ring, wide=1) - expected).norm() < 0.15 * (logits(ring) - expected).norm()


@pytest.mark.parametrize("precision", [Precision.F32, Precision.Q4])
def test_a_sequences_bits_do_not_depend_on_its_batch_the_split_or_the_threads(tiny, three, precision):
    model = Model(tiny, precision)
    draw = random.Random(0)
    whole = with_adapters(model.ring(core_backend()), **three)
    split = with_adapters(model.ring(core_backend(3), cuts=[1, 3]), **three)
    for _ in range(10):
        tokens = []
        spans = []
        expected = []
        for slot in range(6):
            own = draw.choices(range(256), k=draw.choice([1, 2, 7, 30]))
            weights = {key: draw.random() for key in draw.sample(list(three), draw.randint(0, 3))}
            wanted = draw.randint(slot == 0, len(own))
            mix = tuple(LoraWeight(*item) for item in reversed(weights.items()))
            spans.append(replace(span(0, len(own), range(2 * slot, 64), wanted, slot), mix=mix))
            expected.append(logits(whole, own, **weights)[len(own) - wanted :])
            tokens += own
        assert torch.equal(split.run(tokens, *spans), torch.cat(expected))


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_on_a_gguf_whose_queries_and_keys_are_permuted_or_fused(tmp_path, family):
    base = family_model(tmp_path / "base", family)
    folder = tmp_path / "gguf"
    folder.mkdir()
    engine = open_model("model", Folder(write_gguf(base, folder / "model.gguf").parent)).engine
    shard = load_shard(
        engine,
        range(4),
        lambda part: convert_whole(engine, part, Precision.F32),
        Precision.F32,
        8,
        core_backend(),
    )
    adapter = random_adapter(base, tmp_path / "it")
    ring = with_adapters(Ring([shard]), it=adapter)
    torch.testing.assert_close(logits(ring, it=1), logits_of(adapted(base, adapter)), atol=1e-3, rtol=0)


def test_the_base_is_untouched_and_a_dropped_adapter_is_an_error(tiny, three):
    ring = Model(tiny, Precision.Q8).ring(core_backend())
    before = logits(ring)
    assert not torch.equal(logits(with_adapters(ring, **three), wide=1), before)
    assert torch.equal(logits(ring), before)
    ring[0].adapters.drop("wide")
    with pytest.raises(ValueError, match="does not hold the adapter wide"):
        logits(ring, wide=1)
