"""Keeps heartbeats small, by sending digests in place of the records that a peer holds already.

The bulk of a state is its catalog, and the model in each of its plans: templates, examples, files and costs.
A digest stands for exactly the records that it was made from, so the receiver rebuilds the very state that
was sent. Nothing outside this folder sees a digest, and two nodes need not have the same catalog.
"""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from cluster.peers import ringlet_pb2 as pb
from cluster.peers.codec import decode, decode_state, encode
from cluster.protocol.errors import Interrupted
from topology.access_tokens import AccessToken
from topology.state import Adapter, DeploymentStatus, Model, NodeId, NodeState

DIGESTS_PROTOCOL = 2  # the first that has the call `BriefHeartbeat`
DIGEST_BYTES = 16

_NO_MODEL = decode(pb.Model(), Model)


@dataclass(frozen=True)
class Records:
    """What one digest stands for: a catalog, or a plan's model alone."""

    models: tuple[Model, ...]
    adapters: tuple[Adapter, ...] = ()
    access_tokens: tuple[AccessToken, ...] = ()


class DigestCodec:
    """Converts between whole states and brief ones. It holds the records of each node's last state."""

    def __init__(self) -> None:
        self._own: dict[str, Records] = {}
        self._heard: dict[NodeId, dict[str, Records]] = {}
        self._held_by: dict[NodeId, frozenset[str]] = {}

    def held_for(self, peer: NodeId) -> dict[str, Records]:
        """Returns the records, by digest, that the peer need not send."""
        return self._own | self._heard.get(peer, {})

    def held_by(self, peer: NodeId) -> frozenset[str]:
        """Returns the digests that the peer last said that it held. It may have dropped some since."""
        return self._held_by.get(peer, frozenset())

    def encode(self, own: NodeState, peer: NodeId, peer_holds: Collection[str]) -> pb.BriefState:
        """Makes this node's state brief. It attaches the records whose digests are not in `peer_holds`."""
        catalog = Records(own.models, own.adapters, own.access_tokens)
        bulk = [catalog, *(Records((d.plan.model,)) for d in own.deployments)]
        digests = [self._digest(records) for records in bulk]
        self._own = dict(zip(digests, bulk, strict=True))
        deployments = tuple(_with_model(deployment, _NO_MODEL) for deployment in own.deployments)
        brief = replace(own, models=(), adapters=(), access_tokens=(), deployments=deployments)
        return pb.BriefState(
            state=encode(brief, pb.NodeState),
            catalog=digests[0],
            plan_models=digests[1:],
            attached={
                digest: encode(records, pb.Records)
                for digest, records in self._own.items()
                if digest not in peer_holds
            },
            holds=self.held_for(peer),
        )

    def decode(self, message: pb.BriefState, held: Mapping[str, Records]) -> NodeState | None:
        """Rebuilds a peer's whole state. Returns None if a digest is neither attached nor in `held`."""
        if not message.HasField("state"):
            return None
        state = decode_state(message.state)
        self._held_by[state.id] = frozenset(message.holds)
        found = {}
        for digest in (message.catalog, *message.plan_models):
            if digest in held:
                found[digest] = held[digest]
            elif digest in message.attached:
                found[digest] = decode(message.attached[digest], Records)
            else:
                return None
        has_models = all(found[digest].models for digest in message.plan_models)
        if not has_models or len(message.plan_models) != len(state.deployments):
            raise Interrupted("a heartbeat has a plan with no model")
        self._heard[state.id] = found
        catalog = found[message.catalog]
        deployments = tuple(
            _with_model(deployment, found[digest].models[0])
            for deployment, digest in zip(state.deployments, message.plan_models, strict=True)
        )
        return replace(
            state,
            models=catalog.models,
            adapters=catalog.adapters,
            access_tokens=catalog.access_tokens,
            deployments=deployments,
        )

    def forget(self, peer: NodeId) -> None:
        self._heard.pop(peer, None)
        self._held_by.pop(peer, None)

    def _digest(self, records: Records) -> str:
        for digest, last in self._own.items():
            if last == records:  # mostly the same objects, which is far quicker than encoding them
                return digest
        data = encode(records, pb.Records).SerializeToString(deterministic=True)
        return hashlib.blake2b(data, digest_size=DIGEST_BYTES).hexdigest()


def _with_model(deployment: DeploymentStatus, model: Model) -> DeploymentStatus:
    return replace(deployment, plan=replace(deployment.plan, model=model))
