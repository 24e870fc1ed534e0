"""Who is declared lost, and who is not. The peer that stalls, freezes or dies is a process of its own."""

import asyncio
import contextlib
import ctypes
import gc
import multiprocessing
import os
import signal
import time

import psutil
import pytest

from cluster.peers import liveness, mesh
from cluster.peers import ringlet_pb2 as pb
from cluster.peers.ringlet_pb2_grpc import NodeStub
from cluster.protocol.errors import Interrupted
from cluster.protocol.job import Job, Sampling
from tests.support.forked import Forked
from tests.support.peers import Peer, Relay, meet, transport, until

STALL_SECONDS = liveness.SILENT_SECONDS + 2
STALLS = {
    "sleep": time.sleep,
    "hold the GIL": lambda seconds: ctypes.PyDLL(None).sleep(seconds),
}


def serve(pipe):
    """Stalls its event loop as it is told to, and then reports the losses that it has declared."""

    async def run():
        async with Peer("far").running() as peer:
            pipe.send(peer.address)
            while True:
                stall, seconds = await asyncio.to_thread(pipe.recv)
                STALLS[stall](seconds)
                peer.heard.clear()
                await until(lambda: peer.alive() and len(peer.heard) > 2)
                pipe.send(peer.roster.losses)

    asyncio.run(run())


class Far:
    def __init__(self):
        self.pipe, theirs = multiprocessing.Pipe()
        context = Forked.context or multiprocessing.get_context("spawn")
        self.process = context.Process(target=serve, args=(theirs,), daemon=True)
        self.process.start()

    async def stall(self, how, seconds):
        self.pipe.send((how, seconds))
        await until(self.pipe.poll)
        return self.pipe.recv()


@pytest.fixture
async def pair():
    far = Far()
    try:
        async with Peer("near").running() as near:
            await until(far.pipe.poll, 120)
            await near.mesh.greet(far.pipe.recv())
            await until(near.alive)
            assert await far.stall("sleep", 0) == []
            yield near, far
    finally:
        far.process.kill()
        far.process.join()


async def test_a_busy_node_is_not_lost_and_loses_nobody(pair):
    near, far = pair
    assert await far.stall("hold the GIL", STALL_SECONDS) == []
    assert near.roster.losses == []


async def test_a_frozen_node_is_lost_and_blames_nobody_when_it_thaws_and_a_dead_one_is_lost(pair, caplog):
    near, far = pair
    (address,) = near.roster.addresses()

    def connections_to_far():
        gc.collect()  # gRPC keeps a closed channel's connection for as long as a cancelled call's object lives
        ends = [each.raddr for each in psutil.Process().net_connections("tcp") if each.raddr]
        return len([end for end in ends if address.endswith(f":{end.port}")])

    os.kill(far.process.pid, signal.SIGSTOP)
    await until(lambda: near.roster.losses)
    assert "Node far was lost: it was silent for 4 s" in caplog.messages
    os.kill(far.process.pid, signal.SIGCONT)
    await until(near.alive)
    assert await far.stall("sleep", 0) == []
    await until(lambda: connections_to_far() == 1, 30)  # no probe is left open
    far.process.kill()
    await until(lambda: not near.alive())
    assert near.roster.losses[1:] == [("far", "its connection broke")]


async def test_a_loop_that_is_stuck_for_good_is_given_up_on(pair, monkeypatch):
    near, far = pair
    monkeypatch.setattr(liveness, "STUCK_SECONDS", 5)
    far.pipe.send(("sleep", 600))
    await until(lambda: near.roster.losses)
    assert near.roster.losses == [("far", "its process runs, but it answered no heartbeat for 5 s")]


@pytest.fixture
async def relayed():
    async with Peer("a").running() as a, Peer("b").running() as b, Relay().before(b) as relay:
        await meet(a, b)
        yield a, b, relay


async def more_heartbeats(peer):
    peer.heard.clear()
    await until(lambda: len(peer.heard) > 2)


async def test_a_stall_here_in_the_middle_of_a_heartbeat_is_not_the_peers_fault(relayed):
    a, b, relay = relayed
    relay.passing.clear()
    a.roster.announce()
    await asyncio.sleep(liveness.TICK_SECONDS)
    STALLS["sleep"](STALL_SECONDS)
    relay.passing.set()
    await more_heartbeats(a)
    assert a.roster.losses == b.roster.losses == []


async def test_a_connection_that_breaks_under_a_heartbeat_is_opened_again(relayed):
    a, _, relay = relayed
    relay.passing.clear()
    a.roster.announce()
    await asyncio.sleep(liveness.TICK_SECONDS)
    connections = len(relay.carried)
    relay.cut()
    relay.passing.set()
    await more_heartbeats(a)
    assert len(relay.carried) > connections and a.roster.losses == []


async def test_grpc_ends_a_call_on_a_silent_link_long_before_its_default_minute():
    async with Peer("b").running() as b, Relay().before(b) as relay:
        b.answering.clear()
        async with contextlib.aclosing(b.mesh._connect(relay.address)) as head:
            token = asyncio.ensure_future(anext(head.generate("plan", Job((1,), 1, (), Sampling()))))
            await until(lambda: b.jobs)
            relay.passing.clear()
            with pytest.raises(Interrupted):
                await asyncio.wait_for(token, 40)


async def test_proxy_variables_do_not_touch_the_links(monkeypatch):
    async with Peer("a").running() as a, Peer("b").running() as b, Relay().before(b) as proxy:
        b.fields["addresses"] = (b.address,)
        for name in ("no_proxy", "NO_PROXY", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        for name in ("grpc_proxy", "https_proxy", "http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, f"http://{proxy.address}")
        monkeypatch.setenv("GRPC_ADDRESS_HTTP_PROXY", proxy.address)
        monkeypatch.setenv("GRPC_ADDRESS_HTTP_PROXY_ENABLED_ADDRESSES", "127.0.0.0/8")
        await meet(a, b)
        assert proxy.carried == []


async def test_an_error_of_our_own_is_logged_and_the_heartbeats_start_again(relayed, monkeypatch, caplog):
    a, _, _ = relayed
    monkeypatch.setattr(mesh, "RECOVER_SECONDS", 0)
    with monkeypatch.context() as broken:
        broken.setattr(a.roster, "set_round_trip", lambda *_: 1 / 0)
        await until(lambda: a.roster.losses)
    await until(a.alive)
    await more_heartbeats(a)
    assert "ZeroDivisionError" in a.roster.losses[0][1] and "will start again" in caplog.text


def brief(**fields):
    state = pb.NodeState(id="c", incarnation="1", deployments=[{"plan": {"stages": [{}]}}])
    return pb.BriefState(state=state, catalog="x", attached={"x": pb.Records()}, **fields)


@pytest.mark.parametrize(
    ("method", "message", "complaint"),
    [
        ("Heartbeat", pb.NodeState(), "whose it is"),
        ("Heartbeat", pb.NodeState(id="c", incarnation="1", deployments=[{}]), "no stages"),
        ("BriefHeartbeat", brief(), "no model"),
        ("BriefHeartbeat", brief(plan_models=["x"]), "no model"),
        ("Generate", pb.Generation(shared=["unknown"]), "no longer holds"),
    ],
)
async def test_a_malformed_message_is_refused_and_ends_nothing(relayed, method, message, complaint, caplog):
    a, b, _ = relayed
    async with transport().channel(a.address) as channel:
        assert complaint in await getattr(NodeStub(channel), method)(message).details()
    assert a.alive() == ["b"] and b.alive() == ["a"] and "Traceback" not in caplog.text


async def test_addresses_that_are_none_end_nothing(relayed):
    a, _, _ = relayed
    a.mesh.suggest("c", ["", "[", "no address"])
    await more_heartbeats(a)
    assert a.alive() == ["b"] and a.roster.losses == []
