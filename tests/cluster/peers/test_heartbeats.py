"""Heartbeats between real gRPC servers on loopback, whose states the tests set."""

import contextlib
import random
from dataclasses import replace

import grpc
import pytest

from cluster.peers import ringlet_pb2 as pb
from cluster.peers.digests import DigestCodec
from cluster.peers.remote_node import RemoteNode
from cluster.peers.service import NodeService
from cluster.protocol.errors import Interrupted
from tests.support.states import model, offered
from topology.placement import place
from topology.state import Adapter, Alias, DeploymentStatus, LoadOptions, NodeState

TEMPLATE_BYTES = 100_000
SMALL_BYTES = 1000

MODEL = model(ask=LoadOptions(placement="memory", template="t" * TEMPLATE_BYTES))
EXAMPLES = tuple(f"An example, number {number}" for number in range(2000))
CODE = Adapter("code", "m", "source", "", "r", (), examples=EXAMPLES)
MATH = replace(CODE, name="math")
PLAN = place(offered(2000, 2000), MODEL)
BULK = {"models": (MODEL,), "adapters": (CODE, MATH), "deployments": (DeploymentStatus(PLAN),)}


class Plaintext:
    def channel(self, address):
        return grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)])


class MeasuredService(NodeService):
    """Records each call's method, and the bytes of the call and of its answer."""

    def __init__(self, node):
        super().__init__(None, lambda: node.state, node.heard.append, node.digests, None)
        self.node = node

    async def Heartbeat(self, request, context):
        answer = await super().Heartbeat(request, context)
        self.node.calls.append(("whole", request.ByteSize(), answer.ByteSize()))
        return answer

    async def BriefHeartbeat(self, request, context):
        if self.node.state.protocol == 1:
            await context.abort(grpc.StatusCode.UNIMPLEMENTED, "no such method")
        answer = await super().BriefHeartbeat(request, context)
        self.node.calls.append(("brief", request.ByteSize(), answer.ByteSize()))
        return answer


class Node:
    def __init__(self, name, **fields):
        self.state = NodeState(name, "1", **BULK | fields)
        self.digests = DigestCodec()
        self.heard = []
        self.calls = []

    def change(self, **fields):
        self.state = replace(self.state, serial=self.state.serial + 1, **fields)

    async def beat(self, times=1):
        """Checks that each side gets exactly the other's state, and returns the callee's new calls."""
        self.peer.calls.clear()
        for _ in range(times):
            self.peer.heard.clear()
            assert await self.connection.heartbeat(self.state) == self.peer.state
            assert self.peer.heard == [self.state]
        return self.peer.calls


@pytest.fixture
async def pair():
    """Two nodes with the same bulky state, each with a connection to the other."""
    first = Node("a")
    second = Node("b")
    async with contextlib.AsyncExitStack() as stack:
        for caller, callee in ((first, second), (second, first)):
            server = grpc.aio.server()
            port = server.add_insecure_port("127.0.0.1:0")
            MeasuredService(callee).add_to(server)
            await server.start()
            stack.push_async_callback(server.stop, None)
            caller.peer = callee
            caller.connection = RemoteNode(Plaintext(), f"127.0.0.1:{port}", caller.digests, None)
            stack.push_async_callback(caller.connection.aclose)
        yield first, second


def is_small(calls):
    return all(max(sent, answered) < SMALL_BYTES for _, sent, answered in calls)


async def test_the_first_heartbeat_is_whole_and_a_steady_one_is_small(pair):
    a, _ = pair
    first, _, *steady = await a.beat(5)
    assert first[0] == "whole" and min(first[1:]) > 2 * TEMPLATE_BYTES
    assert is_small(steady)
    a.change(deployments=(DeploymentStatus(replace(PLAN, id="next"), ready=True),))
    assert is_small(await a.beat())


async def test_a_changed_catalog_goes_once_and_does_not_come_back(pair):
    a, b = pair
    await a.beat(2)
    await b.beat(2)
    a.change(models=(replace(MODEL, version=1),))
    ((_, sent, answered),) = await a.beat()
    assert sent > TEMPLATE_BYTES and answered < SMALL_BYTES
    b.change(models=a.state.models)
    assert is_small(await a.beat(2)) and is_small(await b.beat(2))


async def test_catalogs_that_differ_for_ever_are_not_sent_again(pair):
    a, b = pair
    a.change(aliases=(Alias("gpt-4", "m"),))
    b.change(aliases=(Alias("gpt-4", "code"),), adapters=(MATH, CODE))
    await a.beat(2)
    await b.beat(2)
    assert is_small(await a.beat(2)) and is_small(await b.beat(2))


async def test_a_peer_of_protocol_1_always_gets_whole_states(pair):
    a, b = pair
    b.change(protocol=1)
    assert [method for method, _, _ in await a.beat(3)] == ["whole"] * 3


async def test_an_older_daemon_that_takes_over_the_address_never_hears_a_brief_state(pair):
    a, b = pair
    await a.beat(3)
    b.change(protocol=1, incarnation="2")
    with pytest.raises(Interrupted):
        await a.beat()
    assert not b.heard


async def test_records_that_the_peer_has_dropped_are_sent_again_at_once(pair):
    a, b = pair
    await a.beat(3)
    b.digests.__init__()  # as after a restart
    brief, again = await a.beat()
    assert brief[1] < SMALL_BYTES < TEMPLATE_BYTES < again[1]
    assert is_small(await a.beat())


async def test_every_state_arrives_whole_through_random_changes(pair):
    rng = random.Random(0)
    models = [replace(MODEL, ask=LoadOptions(template=text)) for text in "xyz"]
    adapters = [replace(CODE, name=name, examples=(name,)) for name in "pq"]
    deployments = [DeploymentStatus(replace(PLAN, model=each)) for each in models]
    choices = {"models": models, "adapters": adapters, "deployments": deployments}
    for node in pair:
        node.change(models=(), adapters=(), deployments=())
    resends = 0
    for _ in range(300):
        node = rng.choice(pair)
        field = rng.choice(list(choices))
        if rng.random() < 0.3:
            node.change(**{field: getattr(node.peer.state, field)})
        else:
            node.change(**{field: tuple(rng.sample(choices[field], rng.randint(0, 2)))})
        resends += len(await rng.choice(pair).beat()) - 1
    assert resends  # the hard case was met


def test_states_that_arrive_out_of_order_each_keep_their_own_lists():
    sender = DigestCodec()
    receiver = DigestCodec()
    listed = NodeState("a", "1", serial=1, adapters=(CODE,))
    unloaded = NodeState("a", "1", serial=2, adapters=(replace(CODE, removed=True),), leases=(CODE,))
    receiver.decode(sender.encode(listed, "b", ()), {})
    holds = receiver.held_for("a")
    late, newer = (sender.encode(state, "b", holds) for state in (listed, unloaded))
    assert receiver.decode(newer, receiver.held_for("a")) == unloaded
    assert receiver.decode(late, receiver.held_for("a")) is None
    assert receiver.decode(late, holds) == listed


def test_a_forgotten_peer_and_an_empty_message_leave_nothing():
    receiver = DigestCodec()
    assert receiver.decode(pb.BriefState(), {}) is None
    receiver.decode(DigestCodec().encode(Node("a").state, "b", ()), {})
    assert receiver.held_for("a")
    receiver.forget("a")
    assert not receiver.held_for("a")
