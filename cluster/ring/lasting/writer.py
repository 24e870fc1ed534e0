"""Writes pages behind the answers: to this node's store, and on to the nodes that would inherit their layers."""

import asyncio
import itertools
import logging
import math
import threading
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from cluster.kv_store import LayerMask, Records, mask_of
from cluster.peers.kv_codec import KeyRecords
from cluster.peers.kv_exchange import KV_PROTOCOL, KvExchange, pieces
from cluster.protocol.frame import Frame
from cluster.ring.lasting.pacing import BESIDE_ANSWERS, BESIDE_PROMPTS, LEAST_BYTES, Pace
from topology.failover import heirs
from topology.state import NodeId, NodeState, Plan

log = logging.getLogger(__name__)

QUEUED_BYTES = 128 << 20  # on their way to the disk. Further pages are dropped.
QUEUED_KEYS = 1 << 16  # on their way to a peer, for each model. Likewise.
BATCH_KEYS = 32
HEIRS_SECONDS = 5  # for which the planner's answer is used
IDLE_SECONDS = 0.25  # without a frame
ANSWER_SECONDS = 1  # after its last token, for which an answer counts as running
LOADED_SECONDS = (
    2  # for which loaded pages wait to be copied, so that the answer they were loaded for goes first
)

KeyLayers = Mapping[bytes, LayerMask]


class _Unsent(NamedTuple):
    layers: LayerMask
    is_new: bool  # it has just been computed, so no heir need be asked whether it has it


def _size_of(records: Records) -> int:
    return sum(map(len, records.values()))


class KvWriter:
    def __init__(self, exchange: KvExchange, snapshot: Callable[[], list[NodeState]]) -> None:
        self.exchange = exchange
        self._last_frame = -math.inf  # when one last ran on this node
        self._last_answer = -math.inf  # and one with an answer's tokens
        self._snapshot = snapshot
        self._event_loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, "kv-writer")
        self._lock = threading.Lock()
        self._queued_bytes = 0
        self._is_failing = False
        self._is_closed = False
        self._plans: dict[str, Plan] = {}  # each model's latest
        self._unsent = defaultdict[str, OrderedDict[bytes, _Unsent]](OrderedDict)  # by model and key
        self._heirs: dict[str, tuple[float, dict[NodeId, LayerMask]]] = {}  # by model, with their time
        self._speeds: dict[NodeId, float] = {}  # of the last large message to each, in bytes a second
        self._has_unsent = asyncio.Event()

    @property
    def has_room(self) -> bool:
        return self._queued_bytes < QUEUED_BYTES and not self.exchange.store.keeps_nothing

    @property
    def pace(self) -> Pace:
        return BESIDE_ANSWERS if time.monotonic() - self._last_answer < ANSWER_SECONDS else BESIDE_PROMPTS

    def note_frame(self, frame: Frame) -> None:
        """Takes each frame that a stage of this node is about to run. A device's thread calls this."""
        self._last_frame = time.monotonic()
        if any(span.end > span.prompt for span in frame.spans):
            self._last_answer = self._last_frame

    def write(self, plan: Plan, key: bytes, records: Records) -> None:
        """Queues the records. A device's thread calls this."""
        size = _size_of(records)
        with self._lock:
            self._queued_bytes += size
        self._thread.submit(self._write, plan, key, records, size)

    def replicate(self, plan: Plan, stored: KeyLayers, delay: float = 0, is_new: bool = False) -> None:
        """Queues stored records for their heirs, after so many seconds. Any thread may call this."""

        def schedule() -> None:
            model = plan.model.name
            if self._plans.get(model) is not plan:
                self._plans[model] = plan
                self._heirs.pop(model, None)
            self._event_loop.call_later(delay, self._enqueue, model, stored, is_new)

        if stored and not self._is_closed:
            self._event_loop.call_soon_threadsafe(schedule)

    def close(self) -> None:
        """Waits for the queued pages to reach the disk."""
        self._is_closed = True
        self._thread.submit(lambda: None).result()

    async def hand_over(self, plan: Plan) -> None:
        """Sends each of the plan's nodes all that this node has stored of its layers, and that it lacks."""
        if plan.has_groups:  # such a plan restores no KV
            return
        model = plan.model.name
        # The writer's thread lists them, after the pages that it has yet to write.
        keys = await asyncio.wrap_future(self._thread.submit(self.exchange.store.keys_of, model))
        for stage in plan.stages:
            if stage.node in self.exchange.nodes():
                for start in range(0, len(keys), BATCH_KEYS):
                    unsent = _Unsent(mask_of(stage.layers), is_new=False)
                    batch = dict.fromkeys(keys[start : start + BATCH_KEYS], unsent)
                    await self._send(stage.node, unsent.layers, model, batch)

    async def run(self) -> None:
        while True:
            await self._has_unsent.wait()
            self._has_unsent.clear()
            for model, unsent in list(self._unsent.items()):
                batch = {key: unsent.pop(key) for key in list(itertools.islice(unsent, BATCH_KEYS))}
                if unsent:
                    self._has_unsent.set()
                if batch:
                    for heir, layers in (await self._heirs_of(model)).items():
                        await self._send(heir, layers, model, batch)

    def _write(self, plan: Plan, key: bytes, records: Records, size: int) -> None:
        try:
            self.exchange.store.write(plan.model.name, key, records)
        except OSError as error:
            if not self._is_failing:
                log.warning("Can't store KV, so conversations may be computed again: %s", error)
            self._is_failing = True
        else:
            self._is_failing = False
            self.replicate(plan, {key: mask_of(records)}, is_new=True)
        finally:
            with self._lock:
                self._queued_bytes -= size

    def _enqueue(self, model: str, stored: KeyLayers, is_new: bool) -> None:
        unsent = self._unsent[model]
        for key, layers in stored.items():
            if key in unsent:
                unsent[key] = _Unsent(unsent[key].layers | layers, unsent[key].is_new and is_new)
            elif len(unsent) < QUEUED_KEYS:
                unsent[key] = _Unsent(layers, is_new)
        self._has_unsent.set()

    async def _heirs_of(self, model: str) -> dict[NodeId, LayerMask]:
        found_at, found = self._heirs.get(model, (-HEIRS_SECONDS, {}))
        if time.monotonic() - found_at >= HEIRS_SECONDS:
            nodes = self._snapshot()
            stages = await asyncio.to_thread(heirs, nodes, self._plans[model], nodes[0].id)
            able = {node.id for node in nodes if node.protocol >= KV_PROTOCOL}
            found = defaultdict(int)
            for stage in stages:
                if stage.node in able:
                    found[stage.node] |= mask_of(stage.layers)
            self._heirs[model] = (time.monotonic(), found)
        return found

    async def _send(
        self, heir: NodeId, layers: LayerMask, model: str, batch: Mapping[bytes, _Unsent]
    ) -> None:
        """Sends the heir what it lacks of those layers."""
        exchange = self.exchange
        asked = [key for key, unsent in batch.items() if unsent.layers & layers and not unsent.is_new]
        held = dict(zip(asked, await exchange.find(heir, model, asked), strict=True)) if asked else {}
        wanted = {key: unsent.layers & layers & ~held.get(key, 0) for key, unsent in batch.items()}
        messages = self._messages(heir, model, wanted)
        while any(wanted.values()) and (items := await exchange.on_thread(next, messages, None)):
            await self._put(heir, model, items)

    def _messages(self, heir: NodeId, model: str, wanted: KeyLayers) -> Iterator[list[KeyRecords]]:
        """Reads the records, and packs each message as full as the link allows just then. It blocks."""
        items: list[KeyRecords] = []
        size = 0
        for key, layers in wanted.items():
            records = self.exchange.store.read(model, key, layers) if layers else {}
            for piece in pieces(records, self._message_bytes(heir)):
                piece_size = _size_of(piece)
                if items and size + piece_size > self._message_bytes(heir):
                    yield items
                    items = []
                    size = 0
                items.append(KeyRecords(key, piece))
                size += piece_size
        if items:
            yield items

    def _message_bytes(self, heir: NodeId) -> int:
        return self.pace.message_bytes(self._speeds.get(heir, 0))

    async def _put(self, heir: NodeId, model: str, items: Sequence[KeyRecords]) -> None:
        began = time.monotonic()
        has_arrived = await self.exchange.put(heir, model, items)
        seconds = time.monotonic() - began
        size = sum(_size_of(item.records) for item in items)
        if not has_arrived:
            self._speeds.pop(heir, None)
        elif seconds and size >= LEAST_BYTES // 2:  # a small message's time says little of the link's speed
            self._speeds[heir] = size / seconds
        pause = self.pace.pause_after(seconds)
        while pause > 0 and time.monotonic() - self._last_frame < IDLE_SECONDS + seconds:
            await asyncio.sleep(min(pause, IDLE_SECONDS))
            pause -= IDLE_SECONDS
