import contextlib
import random
from collections import Counter
from dataclasses import replace

import pytest

from cluster.entry.balancer import LONGEST_DETOUR, Balancer, prefixes_of, suited
from cluster.protocol.job import Job, Sampling
from engines.batch import LoraWeight
from tests.support.states import model, nodes
from topology.reconcile import target
from topology.state import AdapterStatus, DeploymentStatus

NODES = nodes(2000, 2000, 2000)
READY = [DeploymentStatus(replace(target([node], model(), None), id=node.id), ready=True) for node in NODES]


def job_of(tokens):
    return Job(tuple(tokens), 1, (), Sampling())


def send(balancer, stack, tokens, ready=READY):
    prefixes = prefixes_of("m", job_of(tokens))
    plan = balancer.choose(ready, prefixes)
    stack.enter_context(balancer.sending(plan, prefixes))
    return plan.id


@pytest.mark.parametrize("seed", range(5))
def test_a_burst_is_spread_evenly_and_each_next_turn_follows_its_conversation(seed):
    rng = random.Random(seed)
    balancer = Balancer()
    prompts = [rng.choices(range(1000), k=rng.randint(40, 3000)) for _ in range(30)]
    with contextlib.ExitStack() as stack:
        homes = [send(balancer, stack, prompt) for prompt in prompts]
    assert set(Counter(homes).values()) == {10}
    for prompt, home in zip(prompts, homes, strict=True):
        with contextlib.ExitStack() as stack:
            assert send(balancer, stack, prompt + [7] * 50) == home


def test_one_system_prompt_leaves_no_replica_idle():
    balancer = Balancer()
    with contextlib.ExitStack() as stack:
        homes = [send(balancer, stack, [1] * 5000 + [index]) for index in range(60)]
    assert set(homes[:LONGEST_DETOUR]) == {"n0"} and set(Counter(homes).values()) == {20}


def test_other_entry_nodes_requests_count():
    with contextlib.ExitStack() as stack:
        assert send(Balancer(), stack, [1], [replace(READY[0], active_requests=3), *READY[1:]]) == "n1"


def test_a_job_keeps_off_a_replica_that_lacks_its_adapter_unless_all_do():
    job = replace(job_of([1]), mix=(LoraWeight("code r", 1),))
    holder = replace(NODES[1], adapter_statuses=(AdapterStatus("n1", 0, "code r", ready=True),))
    assert suited(READY, job, [holder]) == [READY[1]]
    assert suited(READY, job, NODES) == READY
