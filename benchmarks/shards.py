"""Loads a whole model into this process, for the benchmarks that need no daemon."""

from benchmarks.common import CORES
from cluster.models.weights import Weights
from engines.backends.devices import open_backend
from engines.interface import Shard, shard_parts
from engines.kv_pools import KvPools
from engines.offload.cache import ExpertCache


def whole_model(
    weights: Weights, pages: int, expert_cache: ExpertCache | None = None, q8_kv: bool = False
) -> Shard:
    backend = open_backend("cpu", len(CORES))
    engine = weights.engine
    precision = weights.precision
    layers = range(engine.layers)
    parts = {
        name: engine.load_part(name, weights.read(name), precision, backend, expert_cache)
        for name in shard_parts(layers)
    }
    states = {
        layer: engine.new_state(layer, precision, KvPools(pages, q8=q8_kv), backend) for layer in layers
    }
    return engine.shard(layers, parts, states, precision, pages, backend, expert_cache)
