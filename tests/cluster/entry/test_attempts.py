"""The dispatcher, on a make-believe cluster whose heads can be killed."""

import asyncio
import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest

from cluster.entry import attempts
from cluster.entry.dispatcher import Dispatcher
from cluster.entry.leases import AdapterLeases
from cluster.entry.metrics import RequestMetrics
from cluster.peers.roster import Roster
from cluster.protocol.errors import FatalRequest, Interrupted, Unavailable
from cluster.protocol.job import Job, Sampling, Token
from tests.support.states import model
from topology.state import DeploymentStatus, NodeState, Plan, StagePlan

KILLER = 666
MODEL = model()


class Heads:
    """Each plan has one stage. Jobs that come together share a frame, and a token's successor is the next number."""

    def __init__(self):
        self.roster = Roster("entry", "entry")
        self.ids = itertools.count()
        self.deaths = 0
        self.script = []  # for each of the next jobs, what happens to its plan before its first token
        self.node = None
        self.replan()
        catalog = SimpleNamespace(find=lambda name: MODEL)
        leases = AdapterLeases(self.roster, catalog, self.snapshot)
        self.dispatcher = Dispatcher(
            self.roster, catalog, self.snapshot, lambda _: self, leases, RequestMetrics()
        )

    def snapshot(self):
        return [self.roster.membership(), NodeState(self.node, "1", deployments=(self.status,))]

    def replan(self):
        self.node = self.node or f"node-{self.deaths}"
        plan = Plan(
            str(next(self.ids)), MODEL, (StagePlan(self.node, "1", "cpu", 0, 24, 1),), 64, 128, "", ""
        )
        self.status = DeploymentStatus(plan, ready=True)
        self.roster.announce()

    def kill(self):
        self.deaths += 1
        self.node = None
        self.replan()

    async def generate(self, plan, job):
        tokens = list(job.tokens)
        if self.script:
            self.script.pop(0)()
        for left in reversed(range(job.max_tokens)):
            await asyncio.sleep(0.001)
            if KILLER in tokens and plan == self.status.plan.id:
                self.kill()
            await asyncio.sleep(0.001)
            if plan != self.status.plan.id:
                raise Interrupted("the link closed")
            tokens.append(tokens[-1] + 1)
            yield Token(tokens[-1], len(tokens) - 1, "" if left else "length")

    async def answer(self, prompt, seed=0):
        job = Job(tuple(prompt), 5, (), replace(Sampling(), seed=seed))
        return [token.id async for token in self.dispatcher.tokens(MODEL, job)]


@pytest.mark.parametrize("last", [KILLER, KILLER - 2])
@pytest.mark.parametrize("place", [0, 2, 4])
async def test_only_the_killer_among_bystanders_is_refused_and_it_kills_no_more(last, place):
    heads = Heads()
    prompts = [[10], [20], [30], [40]]
    prompts.insert(place, [last])
    results = await asyncio.gather(*map(heads.answer, prompts), return_exceptions=True)
    assert isinstance(results.pop(place), FatalRequest)
    assert results == [list(range(first + 1, first + 6)) for first in (10, 20, 30, 40)]
    with pytest.raises(FatalRequest, match="each of the 2 times"):
        await heads.answer([last], seed=1)
    assert heads.deaths == 2


async def test_a_long_prompt_outlives_two_losses():
    heads = Heads()
    heads.script = [heads.kill] * 2
    assert await heads.answer([1] * 2000) == [2, 3, 4, 5, 6]


async def test_where_nodes_die_anyway_two_losses_are_not_enough():
    heads = Heads()
    for losses in (1, 2, 3, 3):
        heads.script = [heads.kill] * losses
        assert await heads.answer([1]) == [2, 3, 4, 5, 6]
    with pytest.raises(FatalRequest, match="each of the 4 times"):
        await heads.answer([KILLER])


async def test_changes_of_plan_blame_nobody_and_are_bounded():
    heads = Heads()
    heads.script = [heads.replan] * (attempts.MAX_PLANS - 1)
    assert await heads.answer([1]) == [2, 3, 4, 5, 6]
    heads.script = [heads.replan] * attempts.MAX_PLANS
    with pytest.raises(Unavailable, match="made no progress"):
        await heads.answer([1])


async def test_a_listed_plan_that_keeps_refusing_is_given_up(monkeypatch):
    def refuse():
        raise Interrupted("it is not ready")

    monkeypatch.setattr(attempts, "RETRY_SECONDS", 0.1)
    heads = Heads()
    heads.script = [refuse] * 100
    with pytest.raises(Unavailable, match="it is not ready"):
        await heads.answer([1])


async def test_a_connection_that_broke_earlier_hides_no_crash_of_the_same_plan():
    def disconnect():
        raise Interrupted("the link closed")

    heads = Heads()
    heads.script = [disconnect]
    assert await heads.answer([1]) == [2, 3, 4, 5, 6]
    with pytest.raises(FatalRequest, match="each of the 2 times"):
        await heads.answer([KILLER])
    assert heads.deaths == 2
