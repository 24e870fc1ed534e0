"""Footprints, against what is really allocated."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from engines.batch import PAGE_TOKENS
from engines.interface import shard_parts
from engines.precision import Precision
from tests.engines.hf.support import (
    BACKEND,
    HfModel,
    pages_of,
    random_tokens,
    reference,
    save_random,
    tiny_config,
)
from tests.support.shards import span

HYBRIDS = ["qwen3_5_text", "jamba", "lfm2", "nemotron_h", "falcon_h1"]


def held_bytes(cache_layer):
    tensors = [value for value in tree_leaves(vars(cache_layer)) if isinstance(value, torch.Tensor)]
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


@pytest.mark.parametrize("family", ["gpt2", "gpt_oss", "deepseek_v3", "zamba2", *HYBRIDS])
def test_each_layers_weights_are_its_part_and_its_buffers(saved, family):
    model = HfModel(saved(family), Precision.Q4)
    footprint = model.engine.footprint(Precision.Q4, rows=16, backend="core")
    names = shard_parts(range(model.engine.layers))
    head, *layers = (sum(tensor.nbytes for tensor in model.part(name).values()) for name in names)
    for name, buffer in reference(saved(family)).named_non_persistent_buffers():
        if name.startswith("model.layers."):
            layers[int(name.split(".")[2])] += buffer.nbytes
    assert [layer.weights for layer in footprint.layers] == layers
    assert head <= footprint.head < head + 1000  # RoPE's frequencies


@pytest.mark.parametrize("family", ["gpt2", "qwen3_5_text", "gpt_oss"])
def test_a_page_is_transformers_keys_and_values_at_16_bits(saved, family):
    footprint = HfModel(saved(family)).engine.footprint(Precision.Q4, rows=16, backend="core")
    cache = reference(saved(family))(torch.tensor([random_tokens(PAGE_TOKENS)]), use_cache=True).cache
    last = cache.layers[-1]
    assert footprint.layers[-1].page == last.keys.half().nbytes + last.values.half().nbytes


@pytest.mark.parametrize("precision", [Precision.F32, Precision.Q8])
@pytest.mark.parametrize("family", [*HYBRIDS, "mamba2"])
def test_each_layers_pages_and_state_are_what_a_full_shard_holds(saved, family, precision):
    model = HfModel(saved(family), precision)
    ring = model.ring(BACKEND)
    pages = [1 + slot % 3 for slot in range(model.engine.capabilities.slots)]
    for slot, count in enumerate(pages):
        tokens = random_tokens(count * PAGE_TOKENS, seed=slot)
        ring.run(tokens, span(0, len(tokens), pages_of(slot), slot=slot))
    caches = [state.cache for state in ring[0].slots._states.values()]
    for index, layer in enumerate(model.engine.footprint(precision, rows=16, backend="core").layers):
        assert (
            sum(held_bytes(cache.layers[index]) for cache in caches) == layer.state + sum(pages) * layer.page
        )


def test_a_recurrent_layer_has_every_slots_state_and_no_pages(tmp_path):
    config = tiny_config("qwen3_5_text", linear_key_head_dim=256, linear_value_head_dim=256)
    engine = HfModel(save_random(config, tmp_path)).engine
    footprint = engine.footprint(Precision.F32, rows=1, backend="core")
    state = engine.capabilities.slots * 4 * 256 * 256 * 4  # four heads
    for recurrent in footprint.layers[::2]:
        assert state < recurrent.state < 1.2 * state
        assert recurrent.page == 0
    for attention in footprint.layers[1::2]:
        assert attention.state == 0
        assert attention.page > 0
    assert footprint.working < 0.2 * state
