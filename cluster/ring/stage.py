"""A stage runs its layers on each frame and passes the frame on. It decides nothing."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from cluster.machine.worker import Worker
from cluster.protocol.errors import Interrupted
from cluster.protocol.frame import Frame
from cluster.ring.average import Average
from cluster.ring.faults import NodeFault, OutOfMemory, forget_locals
from cluster.ring.kv_cache import KvCache
from cluster.ring.lasting.stage_store import StageStore
from cluster.ring.page_tables import PageTables
from engines.batch import Batch
from engines.buffers import HiddenStates
from engines.capabilities import Capabilities
from engines.interface import Shard
from topology.cost import measured, stage_seconds
from topology.placement import Offer
from topology.state import Plan, StageReport

log = logging.getLogger(__name__)

MAX_FAILED_FRAMES = 16  # in a row. One bad request fails two; this many is a broken device.

Send = Callable[[Frame], None]  # passes a frame to the next stage, from any thread


class Stage:
    """The event loop starts and stops a stage. Its steps run on the device's thread, between other tasks."""

    def __init__(self, plan: Plan, index: int, worker: Worker, send: Send) -> None:
        self.plan = plan
        self.index = index
        self.worker = worker
        self._send = send
        self._event_loop = asyncio.get_running_loop()
        self._fault: asyncio.Future[Exception] = self._event_loop.create_future()
        self._stopped = False
        self.falls_back = False  # some of its parts run on another backend than its device's own
        self._shard: Shard | None = None
        self._kv = KvCache()
        self._store: StageStore | None = None
        self._inbox = deque[Frame]()
        self._page_tables = PageTables(plan.model.context)
        self._step_queued = False
        self._row_seconds: float | None = None

        self._frames_received = 0
        self._frames_run = 0
        self._failures_in_a_row = 0
        self._busy_seconds = 0.0
        self._token_seconds = Average()
        self._created = time.perf_counter()

    def report(self) -> StageReport:
        return StageReport(
            index=self.index,
            frames=self._frames_run,
            busy_seconds=self._busy_seconds,
            age_seconds=time.perf_counter() - self._created,
            token_seconds=self._token_seconds.value,
        )

    def start(
        self, shard: Shard, kv: KvCache, capabilities: Capabilities, store: StageStore | None = None
    ) -> None:
        """Begins to run frames, with any that have arrived during the load. Without a `store`, no KV lasts."""
        if not self._stopped:
            self._row_seconds = self._predict_row_seconds()
            self._kv = kv
            self._store = store
            self._shard = shard
            self.wake()

    def stop(self) -> None:
        """No step begins after this. One that is running ends before the device's next task."""
        self._stopped = True
        self.worker.thread.submit(self._let_go)

    async def watch(self) -> None:
        """Raises the fault that ends this stage, and never returns."""
        raise await self._fault

    def receive(self, frame: Frame) -> None:
        """Takes a frame from the stage before, on that stage's thread or on the event loop."""
        # Page reuse is safe only while every stage sees every frame, in order.
        in_turn = frame.plan == self.plan.id and frame.number == self._frames_received
        if not in_turn or len(self._inbox) > len(self.plan.stages):
            raise Interrupted(f"stage {self.index} got frame {frame.number} of plan {frame.plan} out of turn")
        self._frames_received += 1
        self._inbox.append(frame)
        self.wake()

    def wake(self) -> None:
        """Queues a step, unless one is queued. Any thread may call this."""
        if not self._step_queued:
            self._step_queued = True
            self.worker.thread.submit(self._guarded_step)

    def _predict_row_seconds(self) -> float | None:
        """Returns the time of one token alone, which bounds a row's in a batch.

        Experts on disk have no bound, and nor has a backend whose speed was not measured, or a group, whose
        members may be busy with something else.
        """
        placed = self.plan.stages[self.index]
        if placed.expert_cache or placed.members or self.falls_back:
            return None
        offer = Offer(placed.node, placed.incarnation, self.worker.device, 0)
        return stage_seconds(offer, self.plan.model, placed.layers) if measured([offer]) else 0

    def _expect(self, rows: int) -> None:
        """Tells the device's watchdog how long this step may take."""
        if self._row_seconds is not None:
            self.worker.thread.expect(rows * self._row_seconds)

    def _guarded_step(self) -> None:
        self._step_queued = False
        if self._stopped or self._shard is None:
            return
        self._expect(self.plan.frame_tokens)
        try:
            if self._step(self._shard):
                self.wake()
        except Exception as error:
            self._stopped = True
            exhausted = self.worker.backend.is_out_of_memory(error)
            fault = OutOfMemory(self.worker.device.name) if exhausted else error
            self._event_loop.call_soon_threadsafe(self._report_fault, fault)
        except BaseException as panic:  # from a Rust library. The plan must not wait for this frame.
            self._stopped = True
            self._event_loop.call_soon_threadsafe(self._report_fault, NodeFault(f"it crashed with {panic!r}"))

    def _step(self, shard: Shard) -> bool:
        """Does one frame's work. Returns whether there may be more."""
        if not self._inbox:
            return False
        frame = self._inbox.popleft()
        if frame.number == 0:
            self._send(self._adopt_kv(frame))
        else:
            self._send(self._forward(shard, frame, frame.hidden))
        return bool(self._inbox)

    def _adopt_kv(self, frame: Frame) -> Frame:
        """Tells the head, through frame 0, whether this stage has the KV of the head's last plan, or which pages."""
        kv_from = frame.kv_from if frame.kv_from == self._kv.written_by else ""
        kept_pages = max(frame.kept_pages, self._kv.contents.listing(), key=len)
        self._kv.written_by = self.plan.id
        return replace(frame, kv_from=kv_from, kept_pages=kept_pages)

    def _forward(self, shard: Shard, frame: Frame, inputs: Sequence[int] | HiddenStates | None) -> Frame:
        """Runs the layers. Unless the device itself is failing, an error travels on in the frame."""
        if self._store:
            frame = self._store.transfer(frame)
        elif frame.to_load:
            frame = replace(frame, not_loaded=tuple(range(len(frame.to_load))))
        if not frame.spans and (frame.to_store or frame.to_load):
            return frame
        began = time.perf_counter()
        try:
            # Even a failed frame extends the page tables, which later frames continue.
            batch = self._page_tables.update(frame.spans)
            self._kv.contents.forget_written(batch)
            if frame.error:
                return frame
            if frame.images:
                batch = replace(batch, images=frame.images)
            self._frames_run += 1
            if inputs is None or (self.index > 0 and self._is_too_large(batch)):
                raise ValueError("the frame has no hidden states, or more than the plan allows")
            if batch.rows > self.plan.frame_tokens:  # some engines take a prompt or an image whole
                self._expect(batch.rows)
            hidden = shard.forward(inputs, batch)
        except Exception as error:
            return self._failed(frame, error)
        finally:
            seconds = time.perf_counter() - began
            self._busy_seconds += seconds

        self._failures_in_a_row = 0
        if batch.rows == 1:
            self._token_seconds.add(seconds)
        is_last = self.index == len(self.plan.stages) - 1
        return Frame(
            plan=frame.plan,
            number=frame.number,
            spans=() if is_last else frame.spans,
            to_store=() if is_last else frame.to_store,
            hidden=hidden,
            seconds=frame.seconds + seconds if self.index > 0 else 0,
            images=frame.images and frame.images.after(len(self.plan.stages[self.index].layers)),
        )

    def _is_too_large(self, batch: Batch) -> bool:
        """An image whose rows see each other can't be cut into chunks, so it may go beyond the limit."""
        limit = self.plan.frame_tokens
        return (
            batch.rows > limit and sum(span.count for span in batch.spans if not span.bidirectional) > limit
        )

    def _failed(self, frame: Frame, error: Exception) -> Frame:
        if isinstance(error, Interrupted) or self.worker.backend.is_out_of_memory(error):
            raise error
        log.error("Stage %d failed on frame %d", self.index, frame.number, exc_info=error)
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= MAX_FAILED_FRAMES:
            raise NodeFault(f"{self.worker.device.name} keeps failing: {error}") from None
        return replace(frame, hidden=None, images=None, error=f"stage {self.index} failed: {error}")

    def _report_fault(self, fault: Exception) -> None:
        forget_locals(fault)
        if not self._fault.done():
            self._fault.set_result(fault)

    def _let_go(self) -> None:
        """Drops the stage's references to device memory, so that only the node's remain."""
        self._shard = None
        self._store = None
        self._kv = KvCache()
