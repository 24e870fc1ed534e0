"""This node's picture of the cluster: who is alive, what each last said, and the wanted models."""

import asyncio
import itertools
import logging
import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from cluster.errors import Interrupted
from cluster.pipeline.member import Member
from cluster.tasks import Signal
from topology import wanted
from topology.membership import coordinator_of
from topology.state import Contact, Model, NodeId, NodeState

log = logging.getLogger(__name__)

SETTLE_SECONDS = 2  # nodes that start together are planned for together
LISTEN_SECONDS = 1.8


@dataclass
class _Peer:
    state: NodeState
    member: Member | None  # None once it is lost
    since: float


class Roster:
    def __init__(self, id: NodeId, name: str) -> None:
        self.id, self.name = id, name
        self.incarnation = secrets.token_hex(8)
        self.changed = Signal()  # anything, here or on a peer
        self.announced = Signal()  # something here that peers should hear of at once
        self._peers: dict[NodeId, _Peer] = {}
        self._models: dict[str, Model] = {}
        self._serials = itertools.count(1)

    def open(self, host: Member, describe: Callable[[NodeState], NodeState]) -> None:
        """Completes the roster with the parts that need it first. `describe` fills in their fields."""
        self._host, self._describe, self._since = host, describe, time.monotonic()

    def own(self) -> NodeState:
        peers = self.peers()
        state = NodeState(
            id=self.id,
            incarnation=self.incarnation,
            serial=next(self._serials),
            name=self.name,
            peers=tuple(Contact(peer.id, peer.addresses) for peer in peers),
            follows=coordinator_of(self.id, peers),
            models=self.models(),
        )
        return self._describe(state)

    def peers(self) -> list[NodeState]:
        return [peer.state for peer in self._peers.values() if peer.member]

    def nodes(self) -> list[NodeState]:
        """The live ones, this node first."""
        return [self.own(), *self.peers()]

    def lost(self) -> list[NodeState]:
        return [replace(peer.state, holdings=()) for peer in self._peers.values() if not peer.member]

    def is_alive(self, node: NodeId, incarnation: str) -> bool:
        if node == self.id:
            return incarnation == self.incarnation
        peer = self._peers.get(node)
        return bool(peer and peer.member and peer.state.incarnation == incarnation)

    def name_of(self, node: NodeId) -> str:
        return self.name if node == self.id else self._peers[node].state.name if node in self._peers else node

    def member(self, node: NodeId) -> Member:
        if node == self.id:
            return self._host
        if (peer := self._peers.get(node)) and peer.member:
            return peer.member
        raise Interrupted(f"node {self.name_of(node)} was lost")

    def settling(self) -> bool:
        latest = max([self._since, *(peer.since for peer in self._peers.values() if peer.member)])
        return time.monotonic() - latest < SETTLE_SECONDS

    def unplaced(self, model: str) -> str | None:
        """Why this node's coordinator can't place the model, if it says so."""
        nodes = self.nodes()
        notes = [note for node in nodes if node.id == nodes[0].follows for note in node.unplaced]
        return next((note.text for note in notes if note.model == model), None)

    def models(self) -> tuple[Model, ...]:
        return wanted.in_order(self._models)

    async def ask_for(self, models: Sequence[Model]) -> None:
        """This node's own `--model`s. They are listed at once, at a version that overrides nothing.
        Only when it has heard what the cluster serves can the node tell whether it asks for more."""
        self.merge(models)
        await asyncio.sleep(LISTEN_SECONDS)
        for model in models:
            self._set_models(wanted.ask(self._models, model))

    def merge(self, models: Iterable[Model]) -> None:
        self._set_models(wanted.merge(self._models, models))

    def announce(self) -> None:
        self.announced.fire()
        self.changed.fire()

    def join(self, state: NodeState, member: Member) -> None:
        log.info("Node %s joined", state.name)
        self._peers[state.id] = _Peer(state, member, time.monotonic())
        self.merge(state.models)
        self.announce()

    def update(self, state: NodeState) -> None:
        """States arrive by several calls at once, so an older one may come later."""
        if self.is_alive(state.id, state.incarnation) and state.serial > self._peers[state.id].state.serial:
            followed = coordinator_of(self.id, self.peers())
            self._peers[state.id].state = state
            self.merge(state.models)
            self.changed.fire()
            if coordinator_of(self.id, self.peers()) != followed:
                self.announce()

    def lose(self, node: NodeId) -> None:
        log.warning("Node %s was lost", self.name_of(node))
        self._peers[node].member = None
        self.announce()

    def forget(self, node: NodeId) -> None:
        self._peers.pop(node, None)

    def _set_models(self, models: dict[str, Model]) -> None:
        if models != self._models:
            self._models = models
            self.announce()
