"""Copies one stage's pages to and from the store, as its frames say. It runs on the device's thread."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from cluster.kv_store import LayerMask, layers_in
from cluster.protocol.frame import Frame, Transfer
from cluster.ring.kv_cache import KvCache
from cluster.ring.lasting.keys import ContentKeys, layers_by_pool
from cluster.ring.lasting.writer import LOADED_SECONDS, KvWriter
from engines.backends.fallback import Fallback, backend_of
from engines.backends.interface import Backend
from engines.capabilities import Capabilities
from engines.interface import layer_part
from engines.kv_pools import StateKind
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
        self._writer.note_frame(frame)
        if frame.to_store:
            self._save_all(frame.to_store)
        if not frame.to_load:
            return frame
        missed = self._load_all(frame.to_load)
        return replace(frame, not_loaded=tuple(sorted(missed.union(frame.not_loaded))))

    def _save_all(self, transfers: Sequence[Transfer]) -> None:
        stored: dict[bytes, LayerMask] = {}
        for transfer in transfers:
            layers = self._layers[transfer.pool]
            if not layers:
                continue
            self._note(transfer, layers)
            key = self._keys.of(transfer.key)
            if self._store.lists(self._plan.model.name, key, layers):
                stored[key] = stored.get(key, 0) | layers
            elif self._writer.has_room:
                self._save(transfer, key, layers)
        self._writer.replicate(self._plan, stored)

    def _save(self, transfer: Transfer, key: bytes, layers: LayerMask) -> None:
        count = self._kv.pools.size(transfer.pool)
        records = {
            layer: self._backends[layer].read_page(self._kv.states[layer], transfer.page, count)
            for layer in layers_in(layers)
        }
        self._writer.write(self._plan, key, records)

    def _load_all(self, transfers: Sequence[Transfer]) -> set[int]:
        """Returns the places of those that it lacks."""
        missed = set()
        loaded: dict[bytes, LayerMask] = {}
        for place, transfer in enumerate(transfers):
            layers = self._layers[transfer.pool]
            if not layers:
                continue
            key = self._keys.of(transfer.key)
            if self._load(transfer, key, layers):
                loaded[key] = loaded.get(key, 0) | layers
            else:
                missed.add(place)
        self._writer.replicate(self._plan, loaded, LOADED_SECONDS)  # under this plan, they have other heirs
        return missed

    def _load(self, transfer: Transfer, key: bytes, layers: LayerMask) -> bool:
        """Reads only the layers that don't hold the page already."""
        kept = 0
        if transfer.pool is StateKind.PAGED:
            kept = self._kv.contents.layers_with(transfer.page, transfer.key)
        self._note(transfer, kept)  # a read that fails may leave the others half written
        if layers & ~kept and not self._read(transfer, key, layers & ~kept):
            return False
        self._note(transfer, layers)
        return True

    def _read(self, transfer: Transfer, key: bytes, layers: LayerMask) -> bool:
        model = self._plan.model.name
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
        return True

    def _note(self, transfer: Transfer, layers: LayerMask) -> None:
        """The other pools are left out, since what a sequence needs of them doesn't grow with its length."""
        if transfer.pool is StateKind.PAGED:
            self._kv.contents.note(transfer.page, transfer.key, layers)
