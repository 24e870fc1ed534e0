"""A head and one more stage in this process, on a shard that can be made to fail."""

import asyncio
import contextlib
from dataclasses import replace

import pytest
import torch

from cluster.machine.worker import Worker
from cluster.protocol.errors import Busy, Interrupted, InvalidRequest, RequestError, Unavailable
from cluster.protocol.frame import Frame
from cluster.protocol.job import Job, Sampling
from cluster.ring.head import loop as head_module
from cluster.ring.head.loop import Head
from cluster.ring.stage import NodeFault, OutOfMemory, Stage
from cluster.tasks import stop_all
from engines.batch import Batch
from engines.capabilities import Capabilities
from tests.support.states import model, offered
from topology.placement import place
from topology.state import Device

RAISES, NOT_A_NUMBER, EXHAUSTS = 50, 60, 70
PLAN = replace(place(offered(2000, 2000), model()), id="plan")


class Counting:
    """Follows each token with the next number."""

    vocab_size = 100

    def __init__(self, last):
        self.last = last

    def embed(self, tokens):
        return torch.tensor(tokens)[:, None]

    def forward(self, hidden, batch):
        if self.last and (hidden == RAISES).any():
            raise ValueError("a kernel broke")
        if self.last and (hidden == EXHAUSTS).any():
            raise torch.OutOfMemoryError
        return hidden[batch.logit_row_indices()] if self.last else hidden

    def logits(self, hidden):
        assert len(hidden) <= 64
        return torch.eye(100)[hidden[:, 0] + 1].masked_fill(hidden == NOT_A_NUMBER, torch.nan)


@contextlib.asynccontextmanager
async def ring(plan=PLAN):
    async def link(source, target):
        while True:
            target.receive(await source.outbox.get())

    ready, worker = asyncio.Event(), Worker(Device("cpu", 0), None)
    head, last = Head(plan, worker, ready.set, None), Stage(plan, 1, worker)
    work = [
        head.run(Counting(False), Capabilities()),
        last.run(Counting(True), Capabilities()),
        link(head, last),
        link(last, head),
    ]
    tasks = list(map(asyncio.create_task, work))
    await ready.wait()
    yield head, tasks
    await stop_all(tasks)


async def answer(head, prompt, count=3):
    return [token.id async for token in head.generate(Job(tuple(prompt), count, (), Sampling(0)))]


@pytest.mark.parametrize(
    ("token", "message"), [(RAISES, "stage 1 failed: a kernel broke"), (NOT_A_NUMBER, "not a number")]
)
async def test_a_failure_costs_its_sequence_and_the_ring_goes_on(token, message):
    async with ring() as (head, _):
        bad, *good = await asyncio.gather(
            *(answer(head, [t]) for t in (token - 1, 1, 11)), return_exceptions=True
        )
        assert isinstance(bad, RequestError) and message in str(bad)
        assert good == [[2, 3, 4], [12, 13, 14]]
        assert head.active_requests == head.scheduler.pool.used == 0


@pytest.mark.parametrize(("prompt", "count"), [([], 1), ([100], 1), ([1], 0), ([1] * 1000, 25)])
async def test_the_head_checks_jobs_itself(prompt, count):
    async with ring() as (head, _):
        with pytest.raises(InvalidRequest):
            await answer(head, prompt, count)


async def test_the_257th_waiting_request_is_refused():
    async with ring() as (head, _):
        results = await asyncio.gather(*(answer(head, [1]) for _ in range(257)), return_exceptions=True)
        assert results[:256] == [[2, 3, 4]] * 256 and isinstance(results[256], Busy)


async def test_a_ring_that_stalls_ends_the_plan(monkeypatch):
    monkeypatch.setattr(head_module, "STALL_SECONDS", 0.05)
    async with ring() as (head, tasks):
        tasks[1].cancel()
        asking = asyncio.create_task(answer(head, [1]))
        with pytest.raises(Interrupted, match="no frame has returned"):
            await tasks[0]
        head.close("it stalled")
        with pytest.raises(Interrupted, match="it stalled"):
            await asking


@pytest.mark.parametrize(("plan", "number"), [("another", 0), ("plan", 1)])
async def test_a_frame_out_of_turn_is_refused(plan, number):
    with pytest.raises(Interrupted, match="out of turn"):
        Stage(PLAN, 1, None).receive(Frame(plan, number, Batch(())))


async def test_running_out_of_memory_ends_the_plan_and_is_not_the_requests_fault():
    async with ring() as (head, tasks):
        asking = asyncio.create_task(answer(head, [EXHAUSTS]))
        with pytest.raises(OutOfMemory):
            await tasks[1]
        assert not asking.done()
        await stop_all([asking])


async def test_with_fewer_pages_than_a_context_only_sequences_that_outgrow_them_are_refused():
    async with ring(replace(PLAN, pages=2)) as (head, _):
        for prompt, count in [([1] * 33, 1), ([1] * 30, 9)]:
            with pytest.raises(Unavailable, match="only 32 tokens"):
                await answer(head, prompt, count)
        assert await answer(head, [1] * 30) == [2, 3, 4]


async def test_a_stage_that_fails_every_frame_is_the_nodes_fault():
    async with ring() as (head, tasks):
        asking = [asyncio.create_task(answer(head, [RAISES])) for _ in range(20)]
        with pytest.raises(NodeFault, match="keeps failing"):
            await tasks[1]
        await stop_all(asking)


@pytest.mark.parametrize("count", [0, 2])
async def test_a_prompt_is_scored_a_few_rows_at_a_time_whatever_is_cached(count):
    prompt = [position % 40 for position in range(1000)]
    follows, other = torch.eye(100)[0].log_softmax(0)[:2].tolist()
    async with ring(replace(PLAN, frame_tokens=512)) as (head, _):
        await answer(head, prompt)
        for first in (1, 500, 999):
            job = Job(tuple(prompt), count, (), Sampling(0), logprobs=True, score_from=first)
            tokens = [token async for token in head.generate(job)]
            expected = list(enumerate(prompt + [40, 41][:count]))[first:]
            assert [(token.position, token.id) for token in tokens] == expected
            assert [t.logprob for t in tokens] == pytest.approx([follows if t.id else other for t in tokens])
            assert [token.finish for token in tokens] == [""] * (len(tokens) - 1) + ["length"]
