"""A head and one more stage in this process, on a shard that can be made to fail."""

import asyncio
import contextlib
from dataclasses import replace

import pytest
import torch

from cluster.errors import Busy, Interrupted, InvalidRequest, RequestError
from cluster.pipeline import head as head_module
from cluster.pipeline.frame import Frame
from cluster.pipeline.head import Head
from cluster.pipeline.job import Job, Sampling
from cluster.pipeline.stage import Stage
from cluster.pipeline.worker import Worker
from cluster.tasks import stop_all
from engines.batch import Batch
from tests.support.states import model, offered
from topology.placement import place
from topology.state import Device

RAISES, NOT_A_NUMBER = 50, 60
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
            raise MemoryError("the device is full")
        return hidden[batch.wanted_rows()] if self.last else hidden

    def logits(self, hidden):
        return torch.eye(100)[hidden[:, 0] + 1].masked_fill(hidden == NOT_A_NUMBER, torch.nan)


@contextlib.asynccontextmanager
async def ring():
    async def link(source, target):
        while True:
            target.receive(await source.outbox.get())

    ready, worker = asyncio.Event(), Worker(Device("cpu", 0), None)
    head, last = Head(PLAN, worker, ready.set), Stage(PLAN, 1, worker)
    work = [head.run(Counting(False)), last.run(Counting(True)), link(head, last), link(last, head)]
    tasks = list(map(asyncio.create_task, work))
    await ready.wait()
    yield head, tasks
    await stop_all(tasks)


async def answer(head, prompt, count=3):
    return [token.id async for token in head.generate(Job(tuple(prompt), count, (), Sampling(0)))]


@pytest.mark.parametrize(
    ("token", "message"), [(RAISES, "stage 1 failed: the device is full"), (NOT_A_NUMBER, "not a number")]
)
async def test_a_failure_costs_its_sequence_and_the_ring_goes_on(token, message):
    async with ring() as (head, _):
        with pytest.raises(RequestError, match=message):
            await answer(head, [token - 1])
        assert await answer(head, [1]) == [2, 3, 4]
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
