"""A stream beside a long prompt, on a ring of simulated stages whose rows cost more or less."""

from collections import deque

import pytest

from cluster.protocol.job import Job, Sampling, Token
from cluster.ring.head.prefill_share import PrefillShare
from cluster.ring.head.scheduler import Scheduler
from cluster.ring.head.sequence import Sequence
from cluster.ring.pages import PagePool
from engines.capabilities import Capabilities

PROMPT = 12_000


def speeds(stages, row_cost, stream, prompt):
    """Returns the tokens of each in a unit of time, in which one token alone goes round the ring."""
    scheduler = Scheduler(PagePool(4000), stages, 128, Capabilities())
    share = PrefillShare(128)
    chat = Sequence(Job((1,), 40_000, (), Sampling()))
    long = Sequence(Job((2,) * PROMPT, 1, (), Sampling()))
    for sequence in [chat] * stream + [long] * prompt:
        scheduler.add(sequence)
    now, free_at, due = 0, [0] * stages, deque()
    while not long.ended and (prompt or now < 100):
        if due and due[0] <= now:
            due.popleft()
            share.returned(now)
            spans = scheduler.in_flight[0].live()
            scheduler.record({each: [Token(3, span.end)] for each, span, _ in spans if span.logit_rows})
        step = scheduler.schedule(share.rows)
        if step is None:
            now = max(now, due[0]) if due else now
            continue
        share.sent(step, now)
        at = now
        for stage in range(stages):
            at = free_at[stage] = max(at, free_at[stage]) + (1 + row_cost * (len(step.tokens) - 1)) / stages
        due.append(at)
        now = free_at[0]
    return (len(chat.tokens) - 1) / now, PROMPT / now


@pytest.mark.parametrize("stages", [1, 2, 3, 5])
@pytest.mark.parametrize("row_cost", [0.01, 0.08, 0.3])
def test_both_keep_a_fair_part_of_their_speed_whatever_a_row_costs(stages, row_cost):
    stream, prompt = speeds(stages, row_cost, stream=True, prompt=True)
    assert stream > 0.38 * speeds(stages, row_cost, stream=True, prompt=False)[0]
    assert prompt > 0.45 * speeds(stages, row_cost, stream=False, prompt=True)[1]
