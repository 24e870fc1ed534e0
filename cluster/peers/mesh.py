"""Keeps a connection to every peer, and tells the roster who is alive.

mDNS, `--peer` and other peers only supply addresses. A peer is alive while it answers heartbeats.
"""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from cluster.peers.addresses import join
from cluster.peers.digests import DigestCodec
from cluster.peers.liveness import Unanswered
from cluster.peers.problems import PeerProblems
from cluster.peers.remote_node import RemoteNode
from cluster.peers.roster import Roster
from cluster.peers.transport import Transport
from cluster.protocol.errors import Interrupted, RequestError
from cluster.protocol.node_api import NodeApi
from cluster.tasks import stop_all, wait_at_most
from topology.membership import compatible
from topology.state import NodeId, NodeState

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 1
REDIAL_SECONDS = 1
RECOVER_SECONDS = 5  # after an error of our own
FORGET_SECONDS = 120
COMPLAIN_SECONDS = 5  # a node that others have just heard from, and that we can't reach for this long
MAX_ADDRESSES = 16
NEW_ID_PROTOCOL = 2  # the first whose nodes can take a new id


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
        self,
        roster: Roster,
        transport: Transport,
        digests: DigestCodec,
        problems: PeerProblems,
        tasks: asyncio.TaskGroup,
        own_state: Callable[[], NodeState],
        on_state: Callable[[NodeState], None],
        store_id: Callable[[NodeId], None],
    ) -> None:
        """`on_state` hears each state that the roster takes, in the same turn of the event loop.

        `store_id` keeps a new id of this node for its next start. It may block.
        """
        self._roster = roster
        self._transport = transport
        self._digests = digests
        self._problems = problems
        self._tasks = tasks
        self._own_state = own_state
        self._on_state = on_state
        self._store_id = store_id
        self._seeking_clone = False
        self._leads: dict[NodeId, _Lead] = {}
        self._connections: dict[NodeId, RemoteNode] = {}  # to the live peers

    def api_of(self, peer: NodeId) -> NodeApi:
        """Returns the way to call a peer, or raises Interrupted if it is lost."""
        if peer not in self._connections:
            raise Interrupted(f"node {self._roster.name_of(peer)} was lost")
        return self._connections[peer]

    def suggest(self, node: NodeId, addresses: Iterable[str]) -> None:
        """Adds addresses at which to look for the node."""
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
        """Takes a peer's state, from its call or from its answer to ours."""
        if state.id == self._roster.id and state.incarnation != self._roster.incarnation:
            self._meet_clone(state)
        if state.id != self._roster.id and self._admits(state):
            if self._roster.update(state):
                self._on_state(state)
            self.suggest(state.id, state.addresses)
            self._leads[state.id].name = state.name
            for peer in state.peers:
                self.suggest(peer.id, peer.addresses)

    async def greet(self, address: str) -> NodeId | None:
        """Returns the id of the node at that address, if one with this cluster's key answers."""
        async with contextlib.aclosing(self._connect(address)) as connection:
            try:
                state = await connection.heartbeat(self._own_state())
            except RequestError as error:
                if "certificate" in str(error.__cause__).lower():
                    self._problems.other_key(address)
                return None
        self.hear(state)
        self.suggest(state.id, [address])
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
            answers = await asyncio.gather(*map(self.greet, unknown))
            found.update(zip(unknown, answers, strict=True))
            if any(found[address] or self._problems.has(address) for address in addresses):
                self._problems.clear(f"--peer {join(host, port)}")
            else:
                reason = "nothing answers there" if entries else "the name is unknown"
                self._problems.silent_peer(join(host, port), reason)
            await asyncio.sleep(REDIAL_SECONDS)

    def _meet_clone(self, clone: NodeState) -> None:
        """Takes a new id, unless the clone will. The one that started later does, since the other may be serving.

        A state comes only from its own node, over a connection to this process. So the two ran at the same time,
        which no two starts from one home do.
        """
        if clone.protocol >= NEW_ID_PROTOCOL and clone.incarnation > self._roster.incarnation:
            return
        self._roster.take_new_id()
        log.warning("Node %s has a copy of this node's identity, so this node took a new one", clone.name)
        self._tasks.create_task(self._keep_id())

    async def _keep_id(self) -> None:
        try:
            await asyncio.to_thread(self._store_id, self._roster.id)
        except OSError as error:
            log.warning("Can't store the new identity, so it lasts only until this node stops: %s", error)

    def _look_for_clone(self, own: NodeState, peer: NodeState) -> None:
        """Calls any other address at which the peer reaches this node's id. Two clones may know only that peer."""
        listed = [address for link in peer.peers if link.id == own.id for address in link.addresses]
        foreign = [address for address in listed if address not in own.addresses][:MAX_ADDRESSES]
        if foreign and not self._seeking_clone:
            self._seeking_clone = True
            self._tasks.create_task(self._greet_clone(foreign))

    async def _greet_clone(self, addresses: list[str]) -> None:
        try:
            await asyncio.gather(*map(self.greet, addresses), return_exceptions=True)
            await asyncio.sleep(REDIAL_SECONDS)
        finally:
            self._seeking_clone = False

    def _admits(self, state: NodeState) -> bool:
        own = NodeState(self._roster.id, self._roster.incarnation)
        if compatible(own, state):
            return True
        self._problems.other_version(state.name, state.version, older=state.protocol < own.protocol)
        return False

    def _connect(self, address: str) -> RemoteNode:
        return RemoteNode(self._transport, address, self._digests, self.hear)

    async def _follow(self, node: NodeId, lead: _Lead) -> None:
        """Connects to the node again and again, until nobody has mentioned it for a long time."""
        while time.monotonic() - lead.heard_at < FORGET_SECONDS:
            try:
                await self._dial(node, lead)
            except Exception:
                log.exception("The connection to node %s failed, and will start again", lead.name or node)
                await asyncio.sleep(RECOVER_SECONDS)
        del self._leads[node]
        self._roster.forget(node)
        self._digests.forget(node)

    async def _dial(self, node: NodeId, lead: _Lead) -> None:
        """Connects once. Returns when the node is lost or, if it can't join, when it is time to try again."""
        lead.news.clear()
        answer = await self._race(node, lead.addresses)
        if answer is None:
            self._record_failure(node, lead)
        else:
            connection, state = answer
            async with contextlib.aclosing(connection):
                if self._admits(state):
                    lead.failing_since = None
                    self._problems.clear(node)
                    await self._exchange_heartbeats(connection, state)
                    return
        await wait_at_most(lead.news, REDIAL_SECONDS)

    def _record_failure(self, node: NodeId, lead: _Lead) -> None:
        now = time.monotonic()
        if lead.failing_since is None:
            lead.failing_since = now
            return
        still_heard_of = lead.heard_at - lead.failing_since > COMPLAIN_SECONDS
        never_answered = not lead.name and now - lead.failing_since > COMPLAIN_SECONDS
        if still_heard_of or never_answered:
            self._problems.unreachable(node, lead.name, lead.addresses, lead.heard_at)

    async def _race(self, node: NodeId, addresses: list[str]) -> tuple[RemoteNode, NodeState] | None:
        """Calls all the addresses at once, and keeps the first connection on which that very node answers."""
        own = self._own_state()
        connections = [self._connect(address) for address in addresses]
        calls = {asyncio.create_task(connection.heartbeat(own)): connection for connection in connections}
        winner = None
        try:
            pending = set(calls)
            while pending:
                done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                for call in done:
                    if not call.exception() and call.result().id == node:
                        winner = calls[call]
                        return winner, call.result()
            return None
        finally:
            await stop_all(list(calls))
            for connection in connections:
                if connection is not winner:
                    await connection.aclose()

    async def _exchange_heartbeats(self, connection: RemoteNode, first: NodeState) -> None:
        """Exchanges heartbeats with a peer until one fails. This is where a lost node is noticed."""
        self._connections[first.id] = connection
        self._roster.join(first, connection.address)
        try:
            self._on_state(first)
            while True:
                announced = self._roster.announced.next()
                own = self._own_state()
                state = await connection.heartbeat(own)
                if state.id != first.id or state.incarnation != first.incarnation:
                    raise Interrupted("another daemon has its address")
                self._roster.set_round_trip(first.id, connection.round_trip.seconds)
                self.hear(state)
                self._look_for_clone(own, state)
                await wait_at_most(announced, HEARTBEAT_SECONDS)
        except RequestError as error:
            self._roster.lose(first.id, error.reason if isinstance(error, Unanswered) else str(error))
        except Exception as error:
            self._roster.lose(first.id, f"this node failed with {error!r}")
            raise
        finally:
            del self._connections[first.id]
