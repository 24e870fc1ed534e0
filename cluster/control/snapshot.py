"""The cluster at one moment, as this node sees it."""

from collections.abc import Callable, Sequence

from topology.state import Model, ModelProblem, NodeState

# Returns the states of the live nodes, with this node's first.
Snapshot = Callable[[], list[NodeState]]


def why_unplaced(nodes: Sequence[NodeState], model: Model) -> ModelProblem | None:
    """Returns the reason that this node's coordinator gives for not placing that version of the model."""
    problems = (problem for node in nodes if node.id == nodes[0].follows for problem in node.unplaced)
    return next((p for p in problems if p.model == model.name and p.version == model.version), None)
