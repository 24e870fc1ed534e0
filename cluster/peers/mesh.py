"""Keeps a connection to every peer, and tells the roster who is alive.

mDNS, `--peer` and other peers only supply addresses. A peer is alive while it answers heartbeats.
"""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from cluster.peers.addresses import join
from cluster.peers.problems import Problems
from cluster.peers.remote_node import RemoteNode
from cluster.peers.roster import Roster
from cluster.peers.transport import Transport
from cluster.protocol.errors import Interrupted, RequestError
from cluster.tasks import stop_all, wait_at_most
from topology.membership import compatible
from topology.state import NodeId, NodeState

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 1
REDIAL_SECONDS = 1
FORGET_SECONDS = 120
COMPLAIN_SECONDS = 5  # a node that others have just heard from, and that we can't reach for this long
MAX_ADDRESSES = 16


@dataclass
class _Lead:
    """Where a peer may be."""

    addresses: list[str] = field(default_factory=list)  # the most recently heard first
    heard_at: float = 0
    name: str = ""
    failing_since: float | None = None
    news: asyncio.Event = field(default_factory=asyncio.Event)


class Mesh:
    def __init__(
        self, roster: Roster, transport: Transport, problems: Problems, tasks: asyncio.TaskGroup
    ) -> None:
        self._problems = problems
        self._roster = roster
        self._transport = transport
        self._tasks = tasks
        self._leads: dict[NodeId, _Lead] = {}

    def suggest(self, node: NodeId, addresses: Iterable[str]) -> None:
        if node == self._roster.id:
            return
        if node not in self._leads:
            self._leads[node] = _Lead()
            self._tasks.create_task(self._follow(node, self._leads[node]))
        lead = self._leads[node]
        merged = list(dict.fromkeys([*addresses, *lead.addresses]))[:MAX_ADDRESSES]
        if set(merged) != set(lead.addresses):
            lead.news.set()
        lead.addresses = merged
        lead.heard_at = time.monotonic()

    def hear(self, state: NodeState) -> None:
        """A peer's state, from its call or its answer to ours."""
        if state.id == self._roster.id and state.incarnation != self._roster.incarnation:
            self._problems.same_identity(state.name)
        if state.id != self._roster.id and self._admits(state):
            self._roster.update(state)
            self.suggest(state.id, state.addresses)
            self._leads[state.id].name = state.name
            for peer in state.peers:
                self.suggest(peer.id, peer.addresses)

    async def greet(self, address: str) -> NodeId | None:
        """Who is at that address, if anybody that we can talk to."""
        async with contextlib.aclosing(self._connection(address)) as connection:
            try:
                state = await connection.heartbeat(self._roster.own())
            except RequestError as error:
                if "certificate" in str(error.__cause__).lower():
                    self._problems.other_key(address)
                return None
        self.suggest(state.id, [address])
        self.hear(state)
        return state.id

    async def seek(self, host: str, port: int) -> None:
        """Keeps trying a `--peer`, which may start later, or move."""
        found: dict[str, NodeId | None] = {}
        while True:
            try:
                entries = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
            except (OSError, UnicodeError):
                entries = []
            alive = {self._roster.id, *(peer.id for peer in self._roster.peers())}
            addresses = {join(str(entry[4][0]), port) for entry in entries}
            unknown = [address for address in addresses if found.get(address) not in alive]
            found.update(zip(unknown, await asyncio.gather(*map(self.greet, unknown)), strict=True))
            if any(found[address] or self._problems.has(address) for address in addresses):
                self._problems.clear(f"--peer {join(host, port)}")
            else:
                self._problems.silent_peer(
                    join(host, port), "nothing answers there" if entries else "the name is unknown"
                )
            await asyncio.sleep(REDIAL_SECONDS)

    def _admits(self, state: NodeState) -> bool:
        own = NodeState(self._roster.id, self._roster.incarnation)
        if not compatible(own, state):
            self._problems.other_version(state.name, state.version, older=state.protocol < own.protocol)
        return compatible(own, state)

    def _connection(self, address: str) -> RemoteNode:
        return RemoteNode(self._transport, address, self.hear)

    async def _follow(self, node: NodeId, lead: _Lead) -> None:
        while time.monotonic() - lead.heard_at < FORGET_SECONDS:
            lead.news.clear()
            answer = await self._race(node, lead.addresses)
            if answer and self._admits(answer[1]):
                lead.failing_since = None
                self._problems.clear(node)
                await self._keep_alive(*answer)
                continue
            if answer:
                await answer[0].aclose()
            elif (since := lead.failing_since) is None:
                lead.failing_since = time.monotonic()
            elif lead.heard_at - since > COMPLAIN_SECONDS or (
                not lead.name and time.monotonic() - since > COMPLAIN_SECONDS
            ):
                self._problems.unreachable(node, lead.name, lead.addresses, lead.heard_at)
            await wait_at_most(lead.news, REDIAL_SECONDS)
        del self._leads[node]
        self._roster.forget(node)

    async def _race(self, node: NodeId, addresses: list[str]) -> tuple[RemoteNode, NodeState] | None:
        """The first address at which that very node answers."""
        own = self._roster.own()
        winner = None
        connections = [self._connection(address) for address in addresses]
        calls = {asyncio.create_task(connection.heartbeat(own)): connection for connection in connections}
        try:
            pending = set(calls)
            while pending and not winner:
                done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                answers = [
                    (calls[c], c.result()) for c in done if not c.exception() and c.result().id == node
                ]
                winner = answers[0] if answers else None
            return winner
        finally:
            await stop_all(list(calls))
            for connection in connections:
                if not winner or connection is not winner[0]:
                    await connection.aclose()

    async def _keep_alive(self, connection: RemoteNode, first: NodeState) -> None:
        self._roster.join(first, connection, connection.address)
        try:
            while True:
                announced = self._roster.announced.next()
                state = await connection.heartbeat(self._roster.own())
                if (state.id, state.incarnation) != (first.id, first.incarnation):
                    raise Interrupted("another daemon has its address")
                self._roster.time_link(first.id, connection.round_trip.seconds)
                self.hear(state)
                await wait_at_most(announced, HEARTBEAT_SECONDS)
        except RequestError:
            self._roster.lose(first.id)
        finally:
            await connection.aclose()
