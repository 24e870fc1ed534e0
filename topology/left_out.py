"""Why a node has no part in a plan."""

from collections.abc import Sequence

from topology.state import NodeId, NodeState, Plan


def left_out(nodes: Sequence[NodeState], group: Sequence[NodeState], plan: Plan) -> dict[NodeId, str]:
    def reason(node: NodeState) -> str:
        if failure := next((note for note in node.failures if note.model == plan.model.name), None):
            return f"it can't load the model: {failure.text.rstrip('.')}"
        if all(node.id != member.id for member in group):
            return "it lacks a link to one of the other nodes"
        if any(node.id in member.doubts for member in group):
            return "it has only just joined"
        return "the plan does not need it"

    return {
        node.id: reason(node) for node in sorted(nodes, key=lambda n: n.name) if node.id not in plan.nodes
    }
