"""Exchanges over real TLS connections on loopback."""

import asyncio
import random
import socket

import pytest

from cluster.peers.exchange import SocketExchange
from cluster.peers.group_port import GroupPort
from cluster.peers.trust import Trust
from cluster.protocol.errors import Interrupted


def with_members(count, test):
    """Runs the test with each member's exchange."""

    async def run():
        sockets = [{} for _ in range(count)]
        calls = asyncio.Queue()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = GroupPort(listener, Trust("a key").certificates())
            serving = asyncio.create_task(port.run())
            with port.answering("group", lambda rank, connection: calls.put_nowait(connection)):
                for rank in range(count):
                    for other in range(rank):
                        sockets[rank][other] = await port.call("127.0.0.1:1", port.port, "group", rank)
                        sockets[other][rank] = await calls.get()
            serving.cancel()
        members = [SocketExchange(rank, own) for rank, own in enumerate(sockets)]
        try:
            await asyncio.wait_for(test(members), 60)
        finally:
            for member in members:
                member.interrupt()
                member.close()

    asyncio.run(run())


def test_pieces_of_any_size_arrive_even_if_they_exceed_the_sockets_buffers():
    async def test(members):
        rng = random.Random(0)
        for sizes in [(1, 0, 70_000), (6 << 20, 6 << 20, 3), (0, 0, 0)]:
            pieces = [rng.randbytes(size) for size in sizes]
            calls = [asyncio.to_thread(m.gather, own, sizes) for m, own in zip(members, pieces, strict=True)]
            assert await asyncio.gather(*calls) == [b"".join(pieces)] * 3
            calls = [asyncio.to_thread(m.collect, own, sizes) for m, own in zip(members, pieces, strict=True)]
            assert await asyncio.gather(*calls) == [b"".join(pieces), b"", b""]

    with_members(3, test)


def test_a_follower_wakes_for_a_message_and_a_members_end_frees_those_that_wait():
    async def test(members):
        leader, follower, third = members
        assert follower.poll_message() is None
        waking = asyncio.create_task(asyncio.to_thread(follower.wait_for_leader))
        leader.broadcast(b"step")
        await waking
        assert follower.poll_message() == b"step"
        waiting = asyncio.create_task(asyncio.to_thread(follower.gather, b"x", (1, 1, 1)))
        third.interrupt()
        with pytest.raises(Interrupted):
            await waiting

    with_members(3, test)
