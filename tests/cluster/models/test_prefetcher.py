import asyncio
from dataclasses import replace
from types import SimpleNamespace

from cluster.control.prefetcher import LayerPrefetcher
from cluster.models.repository import ModelRepository
from cluster.text.language_cache import LanguageCache
from tests.support.hub import REPO
from tests.support.records import describe
from tests.support.waiting import until
from topology.settling import settle


async def test_a_spare_layer_stops_downloading_when_its_model_is_unloaded(hub, tmp_path):
    repository = ModelRepository(tmp_path)
    model = settle([], describe(repository, f"{REPO}:q4"))
    node = SimpleNamespace(id="a", models=[model], deployments=())
    prefetcher = LayerPrefetcher(repository, LanguageCache(repository), node, lambda: [node], print)
    outlook = SimpleNamespace(layers_to_keep=lambda node: ([], [1]))
    hub.fault = lambda name, start: "slow" if start > 8 else None
    fetching = asyncio.create_task(prefetcher._advance(SimpleNamespace(id="p", model=model), outlook))
    await until(lambda: hub.dripping)
    node.models = [replace(model, unloaded=True)]
    assert not await fetching
    await until(lambda: not hub.dripping)
    assert repository.weights(model).stock() == () and prefetcher.warnings() == []
