"""Which nodes work together. There is no election: each node follows the lowest id that it can."""

from collections.abc import Iterable, Sequence

from topology.state import NodeId, NodeState

SETTLE_SECONDS = 2
LONGEST_PROBATION = 300


def compatible(one: NodeState, other: NodeState) -> bool:
    return min(one.protocol, other.protocol) >= max(one.oldest_protocol, other.oldest_protocol)


def probation(recent_losses: int) -> float:
    """Seconds for which a node that has joined is used only if it is needed. Each loss doubles them."""
    return float(min(SETTLE_SECONDS * 2 ** min(recent_losses, 16), LONGEST_PROBATION))


def coordinator_of(own_id: NodeId, peers: Iterable[NodeState]) -> NodeId:
    """The lowest id among this node and the `peers` that it reaches. A link must work both ways."""
    return min([own_id, *(peer.id for peer in peers if peer.reaches(own_id))])


def group_of(coordinator: NodeId, nodes: Sequence[NodeState]) -> list[NodeState]:
    """The coordinator's followers that can all reach each other."""
    group: list[NodeState] = []
    reach = {node.id: {peer.id for peer in node.peers} for node in nodes}
    for node in sorted(nodes, key=lambda node: node.id):
        if node.follows != coordinator:
            continue
        if all(other.id in reach[node.id] and node.id in reach[other.id] for other in group):
            group.append(node)
    return group
