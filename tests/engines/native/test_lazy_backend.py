"""The decoder on a backend whose values support nothing, and are computed only when one is downloaded."""

import ast
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from engines import native
from engines.adapters.peft import Peft
from engines.batch import LoraWeight
from engines.offload.cache import ExpertCache
from engines.precision import Precision
from tests.support.adapters import random_adapter
from tests.support.families import family_model
from tests.support.lazy import LazyBackend, LazyValue
from tests.support.models import VOCAB
from tests.support.shards import Folder, Model, Ring, load_shard, oracle_backend, span

TOKENS = random.Random(0).choices(range(VOCAB), k=50)


def answer(ring, mix=()):
    """Runs a chunk without logit rows, a chunk with some, and then two sequences' tokens in one batch."""

    def run(tokens, *spans):
        return ring.run(tokens, *(replace(each, mix=mix) for each in spans))

    assert not len(run(TOKENS[:23], span(0, 23, wanted=0, length=49)))
    prefill = run(TOKENS[23:49], span(23, 26, wanted=3, length=49))
    decode = run(TOKENS[49:] + TOKENS[:1], span(49, 1), span(0, 1, [7], slot=1))
    return torch.cat([prefill, decode])


@pytest.mark.parametrize(
    "family",
    [
        "llama odd sizes",
        "qwen2",
        "gemma2",
        "gemma3",
        "granitemoe",
        "qwen3_moe mixed",
        "phi3 longrope",
        "gpt_oss",
        "deepseek_v3",
        "gemma4 moe",
        "qwen3_next",
    ],
)
def test_it_gives_the_oracles_logits(tmp_path, family):
    model = Model(family_model(tmp_path, family), Precision.F32)
    lazy = LazyBackend()
    assert torch.equal(answer(model.ring(lazy, cuts=[3])), answer(model.ring(oracle_backend())))
    assert lazy.ops.evaluations == 3 * 2 + 2  # one for each shard's frame, and one for each call of `logits`


def test_with_adapters(tiny, tmp_path):
    peft = Peft(Folder(random_adapter(tiny, tmp_path)))
    results = []
    for backend in (LazyBackend(), oracle_backend()):
        ring = Model(tiny, Precision.F32).ring(backend)
        adapters = ring[0].adapters
        adapters.hold("it", adapters.prepare((layer, peft.part(layer)) for layer in peft.layers))
        results.append(answer(ring, (LoraWeight("it", 0.7),)))
    assert torch.equal(*results)
    assert not torch.equal(results[0], answer(ring))


def test_with_offloaded_experts(tmp_path):
    model = Model(family_model(tmp_path, "mixtral"), Precision.F32)
    cache = ExpertCache(model.engine.footprint(Precision.F32, 64, "torch").least_cache)
    shard = load_shard(model.engine, range(4), model.part, Precision.F32, 8, LazyBackend(), cache)
    assert torch.equal(answer(Ring([shard])), answer(model.ring(oracle_backend())))
    assert cache.misses


@pytest.mark.parametrize("use", [len, bool, iter, lambda x: x[0], lambda x: x + x, lambda x: x.shape])
def test_the_doubles_values_support_nothing(use):
    with pytest.raises((TypeError, AttributeError)):
        use(LazyValue())


def test_only_the_engines_conversion_names_torch():
    def imports_torch(path):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        return any("torch" in name.split(".") for name in names)

    files = Path(native.__file__).parent.glob("*.py")
    assert [path.name for path in files if imports_torch(path)] == ["engine.py"]
