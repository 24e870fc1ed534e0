"""A head and one more stage in this process, on a shard that can be made to fail."""

import asyncio
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from cluster.protocol.errors import Busy, Interrupted, InvalidRequest, RequestError, Unavailable
from cluster.protocol.frame import Frame
from cluster.protocol.job import Job, Sampling
from cluster.ring.faults import NodeFault, OutOfMemory
from cluster.ring.head import head as head_module
from cluster.ring.head.loop import MAX_UNDELIVERED_FRAMES
from cluster.ring.stage import Stage
from cluster.tasks import stop_all
from tests.support.rings import from_hidden, running_ring, to_hidden
from tests.support.states import model, offered
from topology.placement import place
from topology.state import LoadOptions

RAISES, NOT_A_NUMBER, EXHAUSTS = 50, 60, 70
PLAN = replace(place(offered(2000, 2000), model()), id="plan")


class Counting:
    """Follows each token with the next number."""

    vocab_size = 100

    def __init__(self):
        self.threads = set()

    def forward(self, inputs, batch):
        self.threads.add(threading.current_thread())
        if isinstance(inputs, list):
            return to_hidden([[token] for token in inputs])
        if RAISES in from_hidden(inputs):
            raise ValueError("a kernel broke")
        if EXHAUSTS in from_hidden(inputs):
            raise MemoryError
        return inputs.take(batch.logit_row_indices())

    def logits(self, hidden):
        self.threads.add(threading.current_thread())
        assert hidden.rows <= 64
        tokens = from_hidden(hidden)
        return np.where(tokens == NOT_A_NUMBER, np.nan, np.eye(100, dtype=np.float32)[tokens[:, 0] + 1])


def ring(plan=PLAN, **options):
    return running_ring(plan, [Counting(), Counting()], **options)


async def answer(head, prompt, count=3):
    return [token.id async for token in head.generate(Job(tuple(prompt), count, (), Sampling(0)))]


@pytest.mark.parametrize(
    ("token", "message"), [(RAISES, "stage 1 failed: a kernel broke"), (NOT_A_NUMBER, "not a number")]
)
async def test_a_failure_costs_its_sequence_and_the_ring_goes_on(token, message):
    async with ring() as running:
        head = running.head
        bad, *good = await asyncio.gather(
            *(answer(head, [t]) for t in (token - 1, 1, 11)), return_exceptions=True
        )
        assert isinstance(bad, RequestError) and message in str(bad)
        assert good == [[2, 3, 4], [12, 13, 14]]
        assert head.active_requests == head.loop.scheduler.pool.used == 0


@pytest.mark.parametrize(("prompt", "count"), [([], 1), ([100], 1), ([1], 0), ([1] * 1000, 25)])
async def test_the_head_checks_jobs_itself(prompt, count):
    async with ring() as running:
        head = running.head
        with pytest.raises(InvalidRequest):
            await answer(head, prompt, count)


async def test_the_257th_waiting_request_is_refused():
    async with ring() as running:
        head = running.head
        device_is_free = threading.Event()
        head.loop.worker.thread.submit(device_is_free.wait)
        asking = [asyncio.create_task(answer(head, [1])) for _ in range(257)]
        await asyncio.sleep(0)
        device_is_free.set()
        results = await asyncio.gather(*asking, return_exceptions=True)
        assert results[:256] == [[2, 3, 4]] * 256 and isinstance(results[256], Busy)


async def test_a_ring_that_stalls_ends_the_plan(monkeypatch):
    monkeypatch.setattr(head_module, "STALL_SECONDS", 0.05)
    async with ring() as running:
        head = running.head
        running.stages[1].stop()
        asking = asyncio.create_task(answer(head, [1]))
        with pytest.raises(Interrupted, match="no frame has returned"):
            await head.watch_for_stalls()
        head.close("it stalled")
        with pytest.raises(Interrupted, match="it stalled"):
            await asking


@pytest.mark.parametrize(("plan", "number"), [("another", 0), ("plan", 1)])
async def test_a_frame_out_of_turn_is_refused(plan, number):
    with pytest.raises(Interrupted, match="out of turn"):
        Stage(PLAN, 1, None, None).receive(Frame(plan, number))


async def test_running_out_of_memory_ends_the_plan_and_is_not_the_requests_fault():
    async with ring() as running:
        head = running.head
        asking = asyncio.create_task(answer(head, [EXHAUSTS]))
        with pytest.raises(OutOfMemory):
            await running.stages[1].watch()
        assert not asking.done()
        await stop_all([asking])


async def test_with_fewer_pages_than_a_context_only_sequences_that_outgrow_them_are_refused():
    async with ring(replace(PLAN, pages=2)) as running:
        head = running.head
        for prompt, count in [([1] * 33, 1), ([1] * 30, 9)]:
            with pytest.raises(Unavailable, match="only 32 tokens"):
                await answer(head, prompt, count)
        assert await answer(head, [1] * 30) == [2, 3, 4]


async def test_a_stage_that_fails_every_frame_is_the_nodes_fault():
    async with ring() as running:
        head = running.head
        asking = [asyncio.create_task(answer(head, [RAISES])) for _ in range(20)]
        with pytest.raises(NodeFault, match="keeps failing"):
            await running.stages[1].watch()
        await stop_all(asking)


@pytest.mark.parametrize("count", [0, 2])
async def test_a_prompt_is_scored_a_few_rows_at_a_time_whatever_is_cached(count):
    prompt = [position % 40 for position in range(1000)]
    follows, other = torch.eye(100)[0].log_softmax(0)[:2].tolist()
    async with ring(replace(PLAN, frame_tokens=512)) as running:
        head = running.head
        await answer(head, prompt)
        for first in (1, 500, 999):
            job = Job(tuple(prompt), count, (), Sampling(0), logprobs=True, score_from=first)
            tokens = [token async for token in head.generate(job)]
            expected = list(enumerate(prompt + [40, 41][:count]))[first:]
            assert [(token.position, token.id) for token in tokens] == expected
            assert [t.logprob for t in tokens] == pytest.approx([follows if t.id else other for t in tokens])
            assert [token.finish for token in tokens] == [""] * (len(tokens) - 1) + ["length"]


async def test_the_loop_runs_on_the_devices_thread_and_pauses_for_a_busy_event_loop():
    shard = Counting()
    plan = replace(PLAN, model=model(ask=LoadOptions(draft="off")))
    async with running_ring(plan, [shard, Counting()]) as running:
        tokens = running.head.generate(Job((1,), 45, (), Sampling(0)))
        assert (await anext(tokens)).id == 2
        loop = running.head.loop
        while len(loop._undelivered) < MAX_UNDELIVERED_FRAMES or loop._step_queued:
            threading.Event().wait(0.001)  # this holds up the event loop
        assert len(loop._undelivered) == MAX_UNDELIVERED_FRAMES and loop.scheduler.running
        assert [token.id async for token in tokens] == list(range(3, 47))
    assert [thread.name for thread in shard.threads] == ["compute-cpu"]


@pytest.mark.parametrize("whole", [False, True])
async def test_a_decode_names_one_page_unless_an_old_node_needs_them_all(whole):
    plan = replace(PLAN, model=model(ask=LoadOptions(draft="off")))
    async with ring(plan, whole_page_tables=whole) as running:
        await answer(running.head, [1] * 800, 5)
    spans = [span for sender, frame in running.frames for span in frame.spans if span.position >= 800]
    assert [len(span.pages) for span in spans] == [51 if whole else 1] * 4


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.001)


async def test_slow_grammars_hold_up_no_other_job_and_an_abandoned_one_never_starts():
    def vocabulary():
        compiled.append(True)
        may_end.wait()

    def ask(grammar):
        return asyncio.ensure_future(anext(head.generate(Job((1,), 1, (), Sampling(0), grammar=grammar))))

    compiled, may_end = [], threading.Event()
    async with ring() as running:
        head = running.head
        head._vocabulary = vocabulary
        asking = [ask(str(number)) for number in range(40)]
        try:
            await until(lambda: len(compiled) == head_module.GRAMMAR_THREADS)
            assert await asyncio.to_thread(int) == 0 and await answer(head, [1]) == [2, 3, 4]
            await stop_all(asking)
        finally:
            may_end.set()
        assert (await ask("last")).id == 2 and len(compiled) == head_module.GRAMMAR_THREADS + 1


async def test_an_answer_that_is_not_read_is_dropped_once_its_backlog_is_full(monkeypatch):
    monkeypatch.setattr(head_module, "MAX_BACKLOG", 10)
    async with ring() as running:
        tokens = running.head.generate(Job((1,), 45, (), Sampling(0)))
        await anext(tokens)
        await until(lambda: not running.head.active_requests)
        assert [(await anext(tokens)).id for _ in range(10)] == list(range(3, 13))
        with pytest.raises(Busy):
            await anext(tokens)
        assert await answer(running.head, [1]) == [2, 3, 4]


async def test_frames_are_timed_although_the_monotonic_clock_is_as_coarse_as_on_windows(monkeypatch):
    coarse = SimpleNamespace(monotonic=lambda: 0.0, perf_counter=time.perf_counter)
    for module in ("cluster.ring.stage", "cluster.ring.head.loop"):
        monkeypatch.setattr(f"{module}.time", coarse)
    async with ring() as running:
        assert await answer(running.head, [1]) == [2, 3, 4]
        assert all(stage.report().busy_seconds > 0 for stage in running.stages)
