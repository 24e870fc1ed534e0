"""Times exchanges with each peer that this node could share a group with."""

import asyncio
import contextlib
import ssl
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from cluster.peers.exchange import SocketExchange
from cluster.peers.group_port import GroupPort
from cluster.peers.roster import Roster
from cluster.protocol.errors import Interrupted
from cluster.tasks import wait_at_most
from topology.group_cost import can_join
from topology.state import LinkSpeed, NodeId, NodeState

PROBE = "probe"
KNOCK = "knock"  # nothing answers to this name, so the callee hangs up after the handshake
SMALL_BYTES = 1 << 10
LARGE_BYTES = 256 << 10
ROUNDS = 7
SWAPS = 4  # in a round. Of two in a row, one may find its message waiting.
LARGE_SWAPS = 3
PROBE_SECONDS = 20
FIRST_WAIT_SECONDS = 15
LONGEST_WAIT_SECONDS = 900
SAME = 1.3  # figures within this factor are the same, so that plans don't follow noise


@dataclass(frozen=True)
class _Reading:
    incarnation: str
    latest: LinkSpeed
    published: LinkSpeed
    wait: float
    due: float


def time_exchanges(exchange: SocketExchange) -> LinkSpeed:
    """Both ends of a link call this together."""

    def seconds_each(size: int, swaps: int) -> float:
        data = bytes(size)
        began = time.perf_counter()
        for _ in range(swaps):
            exchange.gather(data, (size, size))
        return (time.perf_counter() - began) / swaps

    seconds_each(SMALL_BYTES, SWAPS)  # until both ends are running
    delay = statistics.median(seconds_each(SMALL_BYTES, SWAPS) for _ in range(ROUNDS))
    large = statistics.median(seconds_each(LARGE_BYTES, 1) for _ in range(LARGE_SWAPS))
    return LinkSpeed(delay=delay, bandwidth=LARGE_BYTES / max(large - delay, large / 2))


class LinkMeter:
    """Of a link's two nodes, the one with the lower id measures it.

    The other then checks that it can connect too, since the members of a group call each other by rank.
    """

    def __init__(self, roster: Roster, port: GroupPort, own_state: Callable[[], NodeState]) -> None:
        self._roster = roster
        self._port = port
        self._own_state = own_state
        self._readings: dict[NodeId, _Reading] = {}
        self._threads = ThreadPoolExecutor(4, "link-speed")
        self._timings = 0  # that are running

    async def run(self) -> None:
        if not _may_be_a_member(self._own_state()):
            await asyncio.Future()
        async with asyncio.TaskGroup() as tasks:

            def answer(rank: int, connection: ssl.SSLSocket) -> None:
                tasks.create_task(self._time(SocketExchange(1, {0: connection})))

            with self._port.answering(PROBE, answer):
                while True:
                    changed = self._roster.changed.next()
                    peers = self._roster.peers()
                    self._readings = {p.id: self._readings[p.id] for p in peers if p.id in self._readings}
                    for peer in peers:
                        if self._is_due(peer, peers):
                            await self._measure(peer)
                    await wait_at_most(changed, LONGEST_WAIT_SECONDS)

    def _is_due(self, peer: NodeState, peers: Sequence[NodeState]) -> bool:
        if not peer.group_port or not _may_be_a_member(peer):
            return False
        if peer.id < self._roster.id and not self._may_knock(peer):
            return False
        last = self._readings.get(peer.id)
        is_new = last is None or last.incarnation != peer.incarnation
        if last and not is_new and time.monotonic() < last.due:
            return False
        running = (deployment for node in (self._own_state(), *peers) for deployment in node.deployments)
        return is_new or not any(deployment.active_requests for deployment in running)

    def _may_knock(self, peer: NodeState) -> bool:
        """Says whether the peer has timed the link, and no timing runs here that a handshake would disturb."""
        is_timed = any(link.id == self._roster.id and link.speed.delay for link in peer.peers)
        return is_timed and not self._timings

    async def _probe(self, peer: NodeState, address: str) -> LinkSpeed:
        """Times the link or, from its higher end, only connects. Raises Interrupted if it can't connect."""
        if peer.id < self._roster.id:
            connection = await self._port.call(address, peer.group_port, KNOCK, 0)
            connection.close()
            return LinkSpeed()
        connection = await self._port.call(address, peer.group_port, PROBE, 0)
        return await self._time(SocketExchange(0, {1: connection}))

    async def _measure(self, peer: NodeState) -> None:
        speed = LinkSpeed(blocked=True)
        address = self._roster.address_of(peer.id)
        if address is None:
            return
        with contextlib.suppress(Interrupted):
            speed = await self._probe(peer, address)
        last = self._readings.get(peer.id)
        published = speed
        wait = float(FIRST_WAIT_SECONDS)
        if last and last.incarnation == peer.incarnation:
            wait = min((2 if speed.blocked else 4) * last.wait, LONGEST_WAIT_SECONDS)
            if (
                0 < last.latest.delay < speed.delay
            ):  # a busy end only ever adds time, so it takes two to get worse
                published = last.latest
            if _are_alike(published, last.published):
                published = last.published
        self._readings[peer.id] = _Reading(peer.incarnation, speed, published, wait, time.monotonic() + wait)
        self._roster.set_link_speed(peer.id, published)

    async def _time(self, exchange: SocketExchange) -> LinkSpeed:
        """Returns no figures if the link breaks, or takes too long."""
        timing = self._threads.submit(time_exchanges, exchange)
        self._timings += 1
        try:
            return await asyncio.wait_for(asyncio.wrap_future(timing), PROBE_SECONDS)
        except (Interrupted, TimeoutError):
            return LinkSpeed()
        finally:
            self._timings -= 1
            exchange.interrupt()
            timing.add_done_callback(lambda _: exchange.close())


def _may_be_a_member(node: NodeState) -> bool:
    return any(map(can_join, node.devices))


def _are_alike(one: LinkSpeed, other: LinkSpeed) -> bool:
    pairs = ((one.delay, other.delay), (one.bandwidth, other.bandwidth))
    return one.blocked == other.blocked and all(max(pair) <= SAME * min(pair) for pair in pairs)
