"""Jobs between two real gRPC ends, through a relay that counts their bytes and may be slow."""

import asyncio
import contextlib
import random
import threading
from dataclasses import replace

import grpc
import numpy as np
import pytest

from cluster.peers import ringlet_pb2 as pb
from cluster.peers import shared_parts
from cluster.peers.codec import encode
from cluster.peers.ringlet_pb2_grpc import NodeStub
from cluster.peers.service import NodeService
from cluster.protocol.errors import Interrupted, InvalidRequest
from cluster.protocol.job import Biases, Job, Sampling
from tests.support.peers import Peer, Relay, meet, transport, until

PROMPT = tuple(random.Random(0).choices(range(20_000, 150_000), k=30_000))
BIASES = Biases.of({3 * token: token % 200 - 99.5 for token in range(48_000)})
JOB = Job(PROMPT, 5, (2,), Sampling())


class ReleasedService(NodeService):
    """A head of protocol 1."""

    async def Share(self, request, context):
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "no such method")


@contextlib.asynccontextmanager
async def ring(service=NodeService, **link):
    async with (
        Peer("entry").running() as entry,
        Peer("head").running(service) as head,
        Relay(**link).before(head) as relay,
    ):
        await meet(entry, head)
        yield entry, head, relay


async def answer(entry, job):
    return [token async for token in entry.mesh.api_of("head").generate("plan", job)]


async def send_all(entry, head, jobs):
    """Numbers the jobs by their seeds, and checks that the head gets exactly them."""
    jobs = [replace(job, sampling=replace(job.sampling, seed=seed)) for seed, job in enumerate(jobs)]
    head.jobs.clear()
    assert all(await asyncio.gather(*(answer(entry, job) for job in jobs)))
    assert sorted(head.jobs, key=lambda job: job.sampling.seed) == jobs


def size(job):
    return encode(job, pb.Job).ByteSize()


async def test_a_prompt_of_sixteen_answers_crosses_a_slow_link_once_and_apart_from_heartbeats():
    async with ring(bits_per_second=2e6) as (entry, head, relay):
        earlier = len(relay.carried)
        await send_all(entry, head, [replace(JOB, tokens=(*PROMPT,)) for _ in range(16)])
        assert size(JOB) < sum(relay.carried) < 1.3 * size(JOB)
        assert max(relay.carried[:earlier]) < size(JOB) / 4
        assert entry.roster.losses == head.roster.losses == []


async def test_resumed_answers_share_their_prompt():
    async with ring() as (entry, head, relay):
        await send_all(entry, head, [replace(JOB, tokens=(*PROMPT, *range(n)), answered=n) for n in range(9)])
        assert sum(relay.carried) < 1.3 * size(JOB)


@pytest.fixture
def packings(monkeypatch):
    """Whether each encoding, and each decoding, of many biases ran on the event loop."""
    on_loop = {"encode": [], "decode": []}

    def spy(name, function):
        def call(biases):
            if len(biases) == len(BIASES):
                on_loop[name].append(threading.current_thread() is threading.main_thread())
            return function(biases)

        return call

    monkeypatch.setattr(shared_parts, "encode_biases", spy("encode", shared_parts.encode_biases))
    monkeypatch.setattr(Biases, "of", spy("decode", Biases.of))
    return on_loop


async def test_the_biases_and_grammar_of_64_prompts_are_coded_once_and_off_the_loop(packings):
    jobs = [Job((n,), 5, (), Sampling(biases=BIASES), grammar="é" * 50_000) for n in range(64)]
    async with ring() as (entry, head, relay):
        await send_all(entry, head, jobs)
        assert sum(relay.carried) < 1.1 * size(jobs[0])
    assert packings == {"encode": [False], "decode": [False]}


async def test_a_head_of_protocol_1_gets_whole_jobs_whose_parts_were_encoded_once(packings):
    job = replace(
        JOB, tokens=(*PROMPT, 1, 2), answered=2, grammar="g" * 5000, sampling=Sampling(0.5, biases=BIASES)
    )
    async with ring(ReleasedService) as (entry, head, _):
        await send_all(entry, head, [job] * 3)
    assert packings == {"encode": [False], "decode": [False] * 3}


async def test_an_entry_node_of_protocol_1_may_send_biases_in_any_order():
    message = pb.Job(
        tokens=[1], sampling={"biases": [{"token": 9, "amount": 0.1}, {"token": 4, "amount": -100}]}
    )
    async with Peer("head").running() as head, transport().channel(head.address) as channel:
        await NodeStub(channel).Generate(pb.Generation(job=message)).read()
    biases = head.jobs[0].sampling.biases
    assert biases.tokens.tolist() == [4, 9] and biases.amounts.tolist() == [-100, np.float32(0.1)]
    assert (biases.highest_token, Biases().highest_token, Biases.of({})) == (9, -1, Biases())


async def test_any_mix_of_jobs_arrives_whole_and_both_ends_then_let_go():
    rng = random.Random(0)
    jobs = []
    for _ in range(100):
        tokens = PROMPT[: rng.choice([3, 1023, 1024, 1025, 1027, 3001])]
        biases = Biases.of(dict.fromkeys(range(rng.choice([0, 1, 255, 256, 301])), 1.5))
        grammar = "g" * rng.choice([0, 7, 4095, 4096])
        jobs.append(Job(tokens, 1, (), Sampling(biases=biases), answered=rng.randrange(3), grammar=grammar))
    async with ring() as (entry, head, _):
        await send_all(entry, head, jobs)
        await until(lambda: not head.service._parts._parts and not entry.mesh.api_of("head")._parts._uploads)


async def test_a_job_that_is_cancelled_leaves_the_upload_to_the_others():
    async with ring(bits_per_second=2e6) as (entry, head, relay):
        leaving, staying = (asyncio.create_task(answer(entry, JOB)) for _ in range(2))
        await until(lambda: sum(relay.carried) > size(JOB) / 4)
        leaving.cancel()
        assert await staying
        assert head.jobs[-1] == JOB and sum(relay.carried) < 1.3 * size(JOB)


async def test_after_a_broken_connection_the_part_goes_again():
    async with ring() as (entry, head, relay):
        head.answering.clear()
        first = asyncio.create_task(answer(entry, JOB))
        await until(lambda: head.jobs)
        relay.cut()
        with pytest.raises(Interrupted):
            await first
        await until(lambda: not head.service._parts._parts)
        head.answering.set()
        await send_all(entry, head, [JOB])


async def test_a_job_beyond_grpcs_limit_is_refused_by_name_and_not_as_busy():
    async with ring() as (entry, _, _):
        with pytest.raises(InvalidRequest, match="over 64 MiB"):
            await answer(entry, replace(JOB, grammar="g" * (64 << 20)))
