"""This node's picture of the cluster: who is alive, and what each last said."""

import itertools
import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from cluster.control.catalog import Catalog
from cluster.protocol.errors import Interrupted
from cluster.protocol.node_api import NodeApi
from cluster.tasks import Signal
from topology.membership import SETTLE_SECONDS, coordinator_of, probation
from topology.state import ModelProblem, NodeId, NodeState, PeerLink

log = logging.getLogger(__name__)

START_SECONDS = 1.2  # long enough to hear of a cluster that is already there
JOINING_SECONDS = 30  # a cluster that is met this soon is the one that the node's flags were meant for
LOSS_MEMORY_SECONDS = 600


@dataclass
class _Peer:
    state: NodeState
    member: NodeApi | None  # None once it is lost
    address: str
    since: float
    losses: list[float]
    round_trip: float = 0


class Roster:
    def __init__(self, id: NodeId, name: str, renamable: bool = False) -> None:
        self.id = id
        self.name = name
        self._renamable = renamable
        self.incarnation = secrets.token_hex(8)
        self.changed = Signal()  # anything, here or on a peer
        self.announced = Signal()  # something here that peers should hear of at once
        self.catalog = Catalog(on_change=self.announce)
        self._peers: dict[NodeId, _Peer] = {}
        self._serials = itertools.count(1)

    def open(self, host: NodeApi, describe: Callable[[NodeState], NodeState]) -> None:
        """Completes the roster with the parts that need it first. `describe` fills in their fields."""
        self._host = host
        self._describe = describe
        self._since = time.monotonic()

    def own(self) -> NodeState:
        peers = self.peers()
        state = NodeState(
            id=self.id,
            incarnation=self.incarnation,
            serial=next(self._serials),
            name=self.name,
            peers=tuple(PeerLink(peer.id, peer.addresses, self._peers[peer.id].round_trip) for peer in peers),
            follows=coordinator_of(self.id, peers),
            models=self.catalog.records(),
            doubts=self._doubts(),
            adapters=self.catalog.adapter_records(),
            aliases=self.catalog.aliases(),
        )
        return self._describe(state)

    def peers(self) -> list[NodeState]:
        return [peer.state for peer in self._peers.values() if peer.member]

    def nodes(self) -> list[NodeState]:
        """The live ones, this node first."""
        return [self.own(), *self.peers()]

    def lost(self) -> list[NodeState]:
        return [replace(peer.state, deployments=()) for peer in self._peers.values() if not peer.member]

    def is_alive(self, node: NodeId, incarnation: str) -> bool:
        if node == self.id:
            return incarnation == self.incarnation
        peer = self._peers.get(node)
        return bool(peer and peer.member and peer.state.incarnation == incarnation)

    def name_of(self, node: NodeId) -> str:
        return self.name if node == self.id else self._peers[node].state.name if node in self._peers else node

    def member(self, node: NodeId) -> NodeApi:
        if node == self.id:
            return self._host
        peer = self._peers.get(node)
        if peer and peer.member:
            return peer.member
        raise Interrupted(f"node {self.name_of(node)} was lost")

    def addresses(self) -> dict[str, str]:
        """Each live peer's name, by the address at which it answers. Any thread may call this."""
        return {peer.address: peer.state.name for peer in list(self._peers.values()) if peer.member}

    def starting(self) -> bool:
        return time.monotonic() - self._since < START_SECONDS

    def settling(self) -> bool:
        """Nodes that start together should be planned for together."""
        return any(
            time.monotonic() - peer.since < SETTLE_SECONDS for peer in self._peers.values() if peer.member
        )

    def unplaced(self, model: str) -> ModelProblem | None:
        """Why this node's coordinator can't place the model, if it says so."""
        nodes = self.nodes()
        notes = [note for node in nodes if node.id == nodes[0].follows for note in node.unplaced]
        current = {(known.name, known.version) for known in nodes[0].models if known.name == model}
        return next((note for note in notes if (note.model, note.version) in current), None)

    def announce(self) -> None:
        self.announced.fire()
        self.changed.fire()

    def join(self, state: NodeState, member: NodeApi, address: str) -> None:
        log.info("Node %s joined", state.name)
        now = time.monotonic()
        known = self._peers.get(state.id)
        losses = [loss for loss in (known.losses if known else []) if now - loss < LOSS_MEMORY_SECONDS]
        self._peers[state.id] = _Peer(state, member, address, now, losses)
        self._hear(state)
        self.announce()

    def update(self, state: NodeState) -> None:
        """States arrive by several calls at once, so an older one may come later."""
        if self.is_alive(state.id, state.incarnation) and state.serial > self._peers[state.id].state.serial:
            followed = coordinator_of(self.id, self.peers())
            self._peers[state.id].state = state
            self._hear(state)
            self.changed.fire()
            if coordinator_of(self.id, self.peers()) != followed:
                self.announce()

    def time_link(self, node: NodeId, round_trip: float) -> None:
        self._peers[node].round_trip = round_trip

    def lose(self, node: NodeId) -> None:
        log.warning("Node %s was lost", self.name_of(node))
        self._peers[node].member = None
        self._peers[node].losses.append(time.monotonic())
        self.announce()

    def forget(self, node: NodeId) -> None:
        self._peers.pop(node, None)

    def _hear(self, state: NodeState) -> None:
        self.catalog.hear(state)
        if self._renamable and state.name == self.name and state.id < self.id:
            self.name = f"{self.name}-{self.id[:4]}"
            log.info("Another node is called %s, so this one is now %s", state.name, self.name)
            self.announce()

    def _doubts(self) -> tuple[NodeId, ...]:
        now = time.monotonic()
        return tuple(
            id for id, p in self._peers.items() if p.member and now - p.since < probation(len(p.losses))
        )
