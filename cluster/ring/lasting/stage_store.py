"""Copies one stage's pages to and from the store, as its frames say. It runs on the device's thread."""

import time
from collections.abc import Mapping
from dataclasses import replace

from cluster.kv_store import layers_in
from cluster.protocol.frame import Frame, Transfer
from cluster.ring.kv_cache import KvCache
from cluster.ring.lasting.keys import ContentKeys, layers_by_pool
from cluster.ring.lasting.writer import KvWriter
from engines.backends.fallback import Fallback, backend_of
from engines.backends.interface import Backend
from engines.capabilities import Capabilities
from engines.interface import layer_part
from topology.state import Plan


class StageStore:
    def __init__(
        self,
        plan: Plan,
        kv: KvCache,
        capabilities: Capabilities,
        backend: Backend,
        writer: KvWriter,
        fallbacks: Mapping[str, Fallback],
    ) -> None:
        """Keys name the device's own backend, which decides what layers run on another."""
        self._plan = plan
        self._kv = kv
        self._backends = {layer: backend_of(layer_part(layer), fallbacks, backend) for layer in kv.layers}
        self._writer = writer
        self._store = writer.exchange.store
        self._keys = ContentKeys(plan.model, backend.name)
        self._layers = layers_by_pool(kv.layers, capabilities, kv.pools)

    def transfer(self, frame: Frame) -> Frame:
        """Stores first, since the head may have given a page that it wants stored to a load, or to a span."""
        self._writer.last_frame = time.monotonic()
        for transfer in frame.to_store:
            self._save(transfer)
        if not frame.to_load:
            return frame
        missed = {place for place, transfer in enumerate(frame.to_load) if not self._load(transfer)}
        return replace(frame, not_loaded=tuple(sorted(missed.union(frame.not_loaded))))

    def _save(self, transfer: Transfer) -> None:
        layers = self._layers[transfer.pool]
        if not layers:
            return
        key = self._keys.of(transfer.key)
        if self._store.lists(self._plan.model.name, key, layers):
            self._writer.replicate(self._plan, key, layers)
        elif self._writer.has_room:
            count = self._kv.pools.size(transfer.pool)
            states = {layer: self._kv.states[layer] for layer in layers_in(layers)}
            records = {
                layer: self._backends[layer].read_page(states[layer], transfer.page, count)
                for layer in states
            }
            self._writer.write(self._plan, key, records)

    def _load(self, transfer: Transfer) -> bool:
        layers = self._layers[transfer.pool]
        if not layers:
            return True
        model = self._plan.model.name
        key = self._keys.of(transfer.key)
        records = self._store.read(model, key, layers)
        if len(records) < layers.bit_count():
            return False
        count = self._kv.pools.size(transfer.pool)
        try:
            for layer, data in records.items():
                self._backends[layer].write_page(self._kv.states[layer], transfer.page, count, data)
        except ValueError:  # another kind of device wrote it
            self._store.discard(model, key)
            return False
        self._writer.replicate(self._plan, key, layers)  # under this plan, the layers have other heirs
        return True
