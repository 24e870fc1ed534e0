"""The head's loop: sample a frame that has returned, schedule the next, and run it. It runs on the device's thread."""

import logging
import time
from collections import deque
from collections.abc import Callable

from cluster.machine.worker import Worker
from cluster.protocol.errors import RequestError, Unavailable
from cluster.protocol.frame import Frame, Transfer
from cluster.protocol.job import Token
from cluster.ring.head.images import ImageFeatures
from cluster.ring.head.prefill_share import PrefillShare
from cluster.ring.head.recurrent_cache import RecurrentCache
from cluster.ring.head.sampler import Sampler
from cluster.ring.head.scheduler import Scheduler, Step
from cluster.ring.head.sequence import Sequence, SequenceStatus
from cluster.ring.head.side_cache import SideCache
from cluster.ring.head.speculation.draft_model import DraftModel
from cluster.ring.head.speculation.speculator import Speculator
from cluster.ring.head.verify import Verification, verify
from cluster.ring.head.window_cache import WindowCache
from cluster.ring.kv_cache import KvCache, PrefixCache
from cluster.ring.lasting.loads import PageLoads, PoolKeys, Restore
from cluster.ring.lasting.stage_store import StageStore
from cluster.ring.page_contents import read_listing
from cluster.ring.stage import Send, Stage
from engines.batch import PAGE_TOKENS
from engines.capabilities import Capabilities
from engines.interface import Shard
from engines.kv_pools import StateKind
from topology.state import Plan

log = logging.getLogger(__name__)

# The loop pauses when the event loop is this many frames behind. A tiny model's steps hardly release the GIL,
# and would otherwise starve it.
MAX_UNDELIVERED_FRAMES = 8
# A frame this brief leaves before the last one's tokens do, so that writing them overlaps with the other stages.
BRIEF_FRAME_SECONDS = 0.001

Output = Token | RequestError


class HeadLoop(Stage):
    """The first stage. The scheduler and its sequences change only on the device's thread.

    `on_ready` and `deliver` are called on the event loop.
    """

    def __init__(
        self,
        plan: Plan,
        worker: Worker,
        send: Send,
        on_ready: Callable[[], None],
        deliver: Callable[[Sequence, Output], None],
        whole_page_tables: bool,
    ) -> None:
        super().__init__(plan, 0, worker, send)
        self._on_ready = on_ready
        self._deliver = deliver
        self._whole_page_tables = whole_page_tables
        self.capabilities = Capabilities()
        self.vocab_size = 0
        self.longest_sequence = plan.pages * PAGE_TOKENS  # less than the context only after a loss
        self.images = ImageFeatures(worker.thread, self._encoded)
        self._use_cache(PrefixCache(self._kv.pools))  # until frame 0 has returned
        self._prefill_share = PrefillShare(plan.frame_tokens)
        self._is_loads_turn = False  # frames that load stored pages alternate with the others
        self._frames_sent = 0
        self.frames_returned = 0
        self._samplers: dict[Sequence, Sampler | None] = {}

        # These cross between the event loop and the device's thread.
        self._added = deque[tuple[Sequence, Sampler | None]]()
        self._removed = deque[Sequence]()
        self._undelivered = deque[list[tuple[Sequence, Output]]]()
        self._delivery_queued = False
        self._paused = False
        self._arrival_times = deque[float]()  # of the frames in the inbox

    # Called on the event loop.

    @property
    def waiting(self) -> int:
        return len(self._added) + len(self.scheduler.waiting)

    def start(
        self, shard: Shard, kv: KvCache, capabilities: Capabilities, store: StageStore | None = None
    ) -> None:
        self.capabilities = capabilities
        self.vocab_size = shard.vocab_size
        super().start(shard, kv, capabilities, store)

    def add(self, sequence: Sequence, sampler: Sampler | None) -> None:
        self._added.append((sequence, sampler))
        self._event_loop.call_soon(self.wake)  # so that jobs which arrive together share a frame

    def remove(self, sequence: Sequence) -> None:
        """Forgets the sequence, and cancels it if it has not ended. A second call does no harm."""
        self._removed.append(sequence)
        self.wake()

    def restore(self, restore: Restore) -> None:
        self._loads.add(restore)
        self.wake()

    def store_again(self, pages: PoolKeys) -> None:
        def mark() -> None:
            for pool, key in pages:
                self.prefix_cache.pools[pool].make_lasting(key)
            self.wake()

        self.worker.thread.submit(mark)

    def use_draft(self, shard: Shard, context: int, recurrent: bool = False) -> None:
        def use() -> None:
            if not self._stopped:
                self.speculator.proposer.draft_model = DraftModel(shard, context, self.vocab_size, recurrent)

        self.worker.thread.submit(use)

    def too_long(self) -> Unavailable:
        return Unavailable(
            f"since it lost memory, the cluster has room for sequences of only {self.longest_sequence} tokens. "
            "Bring the lost node back, or add another."
        )

    def receive(self, frame: Frame) -> None:
        if frame.number > 0:
            self._arrival_times.append(time.perf_counter())
        super().receive(frame)

    def deliver_all(self) -> None:
        """Passes on the outputs that the device's thread has handed over."""
        self._delivery_queued = False
        for _ in range(len(self._undelivered)):  # a frame that comes meanwhile queues another delivery
            for sequence, output in self._undelivered.popleft():
                self._deliver(sequence, output)
        if self._paused:
            self._paused = False
            self.wake()

    # Called on the device's thread.

    def _step(self, shard: Shard) -> bool:
        if self.frames_returned == 0:
            return self._open_ring()
        if self._must_pause():
            return False
        self._take_requests()

        # One of each in turn: a group that has been sampled goes out again before the next is sampled.
        outputs = self._take_back(shard, self._inbox.popleft()) if self._inbox else []
        if self._is_loads_turn and self._can_load():
            return self._load(shard, outputs)
        drafting = self.speculator.plan(time.perf_counter())
        if drafting:
            self._hand_over(outputs)
            self._draft(drafting)
            return True
        step = self.scheduler.schedule(self._prefill_share.rows)
        self._loads.begin(len(self.scheduler.running))  # only now has the last restore's sequence its pages
        if step is None and self._can_load():
            return self._load(shard, outputs)
        if self._store and not self.scheduler.in_flight and self.prefix_cache.has_pages_to_store:
            step = self.scheduler.launch_empty()  # no other frame is coming to carry them
        if step is None:
            self.images.encode_next(self.scheduler.running)
            self._hand_over(outputs)
            return bool(self._inbox)
        if self._is_brief(step):
            self._run(shard, step)
            self._hand_over(outputs)
        else:
            self._hand_over(outputs)
            self._run(shard, step)
        self.images.encode_next(self.scheduler.running)
        return True

    def _can_load(self) -> bool:
        return self._loads.has_unsent and not self.scheduler.full

    def _load(self, shard: Shard, outputs: list[tuple[Sequence, Output]]) -> bool:
        self._hand_over(outputs)
        self._run(shard, self.scheduler.launch_empty(), self._loads.next_frame())
        return True

    def _encoded(self, sequence: Sequence, fault: RequestError | None) -> None:
        if fault:
            self.scheduler.cancel(sequence)
            self._hand_over([(sequence, fault)])
        self.wake()

    def _is_brief(self, step: Step) -> bool:
        return 0 < len(step.tokens) * self._token_seconds.value < BRIEF_FRAME_SECONDS

    def _open_ring(self) -> bool:
        """Sends frame 0. Its return says whether every stage has kept the KV behind the prefix cache."""
        kv = self._kv
        if self._frames_sent == 0:
            self._frames_sent = 1
            self._send(Frame(self.plan.id, 0, kv_from=kv.written_by, kept_pages=kv.contents.listing()))
        if not self._inbox:
            return False
        returned = self._inbox.popleft()
        if returned.kv_from and kv.prefix_cache:
            kv.prefix_cache.release_all()
        else:
            kv.prefix_cache = PrefixCache(kv.pools, read_listing(returned.kept_pages))
        kv.written_by = self.plan.id
        self._use_cache(kv.prefix_cache)
        self.frames_returned = 1
        self._event_loop.call_soon_threadsafe(self._on_ready)
        return False

    def _use_cache(self, cache: PrefixCache) -> None:
        plan = self.plan
        self.prefix_cache = cache
        self._loads = PageLoads(cache)
        side_caches: list[SideCache] = []
        if cache.pools[StateKind.WINDOWED].count:
            side_caches.append(WindowCache(cache.pools[StateKind.WINDOWED], self.capabilities.window))
        if self.capabilities.recurrent:
            side_caches.append(RecurrentCache(cache.pools[StateKind.RECURRENT]))
        self.scheduler = Scheduler(
            cache.pools[StateKind.PAGED],
            stages=len(plan.stages),
            frame_tokens=plan.frame_tokens,
            capabilities=self.capabilities,
            whole_page_tables=self._whole_page_tables,
            side_caches=tuple(side_caches),
            ready_rows=self.images.ready_rows,
        )
        # Without pages, an engine can't go back to before a rejected draft token.
        self.speculator = Speculator(
            self.scheduler, self.capabilities.paged and plan.model.ask.draft != "off"
        )

    def _must_pause(self) -> bool:
        if len(self._undelivered) < MAX_UNDELIVERED_FRAMES:
            return False
        self._paused = True
        return len(self._undelivered) >= MAX_UNDELIVERED_FRAMES  # a delivery may have just missed the flag

    def _take_requests(self) -> None:
        # A sequence is added before it is removed, so removals that come meanwhile wait for the next step.
        removals = len(self._removed)
        while self._added:
            sequence, sampler = self._added.popleft()
            self._samplers[sequence] = sampler
            self.scheduler.add(sequence)
        for _ in range(removals):
            sequence = self._removed.popleft()
            self.scheduler.cancel(sequence)
            self.speculator.proposer.forget(sequence)
            self._samplers.pop(sequence, None)

    def _run(self, shard: Shard, step: Step, loads: tuple[Transfer, ...] = ()) -> None:
        began = time.perf_counter()
        to_store = self.prefix_cache.take_pages_to_store()
        frame = Frame(
            self.plan.id,
            self._frames_sent,
            step.spans,
            to_store=to_store if self._store else (),
            to_load=loads,
            images=self.images.rows_of(step),
        )
        frame = self._forward(shard, frame, step.tokens)
        self._frames_sent += 1
        self._is_loads_turn = not loads
        if step.sequences:
            self._prefill_share.sent(step, began)
            self.speculator.sent(step, began, time.perf_counter())
        self._send(frame)

    def _take_back(self, shard: Shard, frame: Frame) -> list[tuple[Sequence, Output]]:
        self.frames_returned += 1
        arrived_at = self._arrival_times.popleft()
        if self.scheduler.in_flight[0].sequences:
            return self._sample(shard, frame, arrived_at)
        self.scheduler.record({})
        if frame.to_load:
            self._loads.record(frame.not_loaded)
        return []

    def _sample(self, shard: Shard, frame: Frame, arrived_at: float) -> list[tuple[Sequence, Output]]:
        """Turns a frame that has returned into tokens."""
        began = time.perf_counter()
        spans = self.scheduler.in_flight[0].live()
        verifications = {
            sequence: Verification(
                sampler=self._samplers[sequence],
                rows=range(row, row + span.logit_rows),
                position=sequence.next_position,
                assumed=sequence.tokens_with_drafts(sequence.next_position, span.end),
            )
            for sequence, span, row in spans
            if span.logit_rows and sequence.status is SequenceStatus.RUNNING and not frame.error
        }
        verify(shard, frame.hidden, list(verifications.values()), self.worker.backend.is_out_of_memory)
        sampled = {sequence: verification.tokens for sequence, verification in verifications.items()}
        now = time.perf_counter()
        self._busy_seconds += now - began
        self._prefill_share.returned(now)
        self.speculator.returned(
            sampled,
            arrived_at=arrived_at,
            other_seconds=frame.seconds,
            sampling_seconds=now - began,
            now=now,
        )

        outputs: list[tuple[Sequence, Output]] = [*self.scheduler.record(sampled, failed=bool(frame.error))]
        for sequence, _, _ in spans:
            if sequence.status is SequenceStatus.FAILED:
                fault = verifications[sequence].fault if sequence in verifications else None
                outputs.append((sequence, fault or RequestError(frame.error)))
            elif len(sequence.tokens) > self.longest_sequence:
                outputs.append((sequence, self.too_long()))
                self.scheduler.cancel(sequence)
        return outputs

    def _hand_over(self, outputs: list[tuple[Sequence, Output]]) -> None:
        if not outputs:
            return
        self._undelivered.append(outputs)
        if not self._delivery_queued:
            self._delivery_queued = True
            self._event_loop.call_soon_threadsafe(self.deliver_all)

    def _draft(self, sequence: Sequence) -> None:
        """Runs one step of the draft model. No answer depends on it, so a failure only puts it out of use."""
        proposer = self.speculator.proposer
        began = time.perf_counter()
        try:
            proposer.run_draft_model(sequence, time.perf_counter)
        except Exception as error:
            log.warning(
                "The draft model of %s failed, and is no longer used: %s", self.plan.model.name, error
            )
            proposer.draft_model = None
        self._busy_seconds += time.perf_counter() - began

    def _let_go(self) -> None:
        super()._let_go()
        self.speculator.proposer.draft_model = None
