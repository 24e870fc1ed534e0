"""Who is alive in the cluster, and what each peer last said."""

import itertools
import logging
import secrets
import time
from dataclasses import dataclass, field, replace

from cluster.tasks import Signal
from topology.membership import SETTLE_SECONDS, coordinator_of, probation
from topology.state import LinkSpeed, NodeId, NodeState, PeerLink

log = logging.getLogger(__name__)

START_SECONDS = 1.2  # long enough to hear of a cluster that is already there
JOINING_SECONDS = 30  # a cluster that is met this soon is the one that the node's flags were meant for
LOSS_MEMORY_SECONDS = 600


@dataclass
class _Peer:
    state: NodeState
    address: str
    joined_at: float
    lost_at: list[float]  # the times of its recent losses
    alive: bool = True
    round_trip: float = 0
    speed: LinkSpeed = field(default_factory=LinkSpeed)


def _new_incarnation() -> str:
    """It begins with the time, so that of two nodes with one id, both can tell which started later."""
    return f"{time.time_ns() // 1_000_000:012x}{secrets.token_hex(4)}"


class Roster:
    def __init__(self, id: NodeId, name: str, renamable: bool = False) -> None:
        self.id = id
        self.name = name
        self.incarnation = _new_incarnation()
        self.changed = Signal()  # anything, here or on a peer
        self.announced = Signal()  # something here that peers should hear of at once
        self.id_changed = Signal()
        self._renamable = renamable
        self._peers: dict[NodeId, _Peer] = {}
        self._serials = itertools.count(1)
        self._started_at = time.monotonic()

    def membership(self) -> NodeState:
        """Begins this node's next state, with the fields that say who it is and whom it reaches."""
        now = time.monotonic()
        alive = self._alive()
        on_probation = (peer for peer in alive if now - peer.joined_at < probation(len(peer.lost_at)))
        return NodeState(
            id=self.id,
            incarnation=self.incarnation,
            serial=next(self._serials),
            name=self.name,
            peers=tuple(
                PeerLink(peer.state.id, peer.state.addresses, peer.round_trip, peer.speed) for peer in alive
            ),
            follows=self._coordinator(),
            doubts=tuple(peer.state.id for peer in on_probation),
        )

    def peers(self) -> list[NodeState]:
        return [peer.state for peer in self._alive()]

    def lost(self) -> list[NodeState]:
        return [replace(peer.state, deployments=()) for peer in self._peers.values() if not peer.alive]

    def is_alive(self, node: NodeId, incarnation: str) -> bool:
        if node == self.id:
            return incarnation == self.incarnation
        peer = self._peers.get(node)
        return peer is not None and peer.alive and peer.state.incarnation == incarnation

    def name_of(self, node: NodeId) -> str:
        if node == self.id:
            return self.name
        peer = self._peers.get(node)
        return peer.state.name if peer else node

    def address_of(self, node: NodeId) -> str | None:
        peer = self._peers.get(node)
        return peer.address if peer and peer.alive else None

    def addresses(self) -> dict[str, str]:
        """Returns each live peer's name, by the address at which it answers. Any thread may call this."""
        return {peer.address: peer.state.name for peer in list(self._peers.values()) if peer.alive}

    def starting(self) -> bool:
        return time.monotonic() - self._started_at < START_SECONDS

    def peer_just_joined(self) -> bool:
        """Says whether a peer has only just joined. Nodes that start together should be planned for together."""
        return any(time.monotonic() - peer.joined_at < SETTLE_SECONDS for peer in self._alive())

    def announce(self) -> None:
        """Says that this node's state has changed, so that peers get a heartbeat at once."""
        self.announced.fire()
        self.changed.fire()

    def take_new_id(self) -> None:
        """Goes on as another node. Every plan that names the old id and incarnation ends."""
        self.id = NodeId(secrets.token_hex(8))
        self.incarnation = _new_incarnation()
        self.id_changed.fire()
        self.announce()

    def join(self, state: NodeState, address: str) -> None:
        log.info("Node %s joined", state.name)
        now = time.monotonic()
        lost_at = self._peers[state.id].lost_at if state.id in self._peers else []
        recent = [then for then in lost_at if now - then < LOSS_MEMORY_SECONDS]
        self._peers[state.id] = _Peer(state, address, joined_at=now, lost_at=recent)
        self._give_up_name_to(state)
        self.announce()

    def update(self, state: NodeState) -> bool:
        """Takes a live peer's state, and says whether it was the newest.

        States arrive by several calls at once, so an older one may come later.
        """
        if not self.is_alive(state.id, state.incarnation):
            return False
        peer = self._peers[state.id]
        if state.serial <= peer.state.serial:
            return False
        followed = self._coordinator()
        peer.state = state
        self._give_up_name_to(state)
        self.changed.fire()
        if self._coordinator() != followed:
            self.announce()
        return True

    def set_round_trip(self, node: NodeId, seconds: float) -> None:
        self._peers[node].round_trip = seconds

    def set_link_speed(self, node: NodeId, speed: LinkSpeed) -> None:
        peer = self._peers.get(node)
        if peer and peer.speed != speed:
            peer.speed = speed
            self.announce()

    def lose(self, node: NodeId, reason: str) -> None:
        log.warning("Node %s was lost: %s", self.name_of(node), reason)
        self._peers[node].alive = False
        self._peers[node].lost_at.append(time.monotonic())
        self.announce()

    def forget(self, node: NodeId) -> None:
        self._peers.pop(node, None)

    def _alive(self) -> list[_Peer]:
        return [peer for peer in self._peers.values() if peer.alive]

    def _coordinator(self) -> NodeId:
        return coordinator_of(self.id, self.peers())

    def _give_up_name_to(self, peer: NodeState) -> None:
        """Renames this node if the peer has the same name and a lower id."""
        if self._renamable and peer.name == self.name and peer.id < self.id:
            self.name = f"{self.name}-{self.id[:4]}"
            log.info("Another node is called %s, so this one is now %s", peer.name, self.name)
            self.announce()
