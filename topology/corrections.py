"""What a token has really taken under a plan, which then counts in place of the prediction."""

import hashlib
from collections.abc import Sequence

from topology.state import NodeState, Plan


def layout_key(plan: Plan) -> str:
    """A digest of the weights, and of which devices run which layers. It changes when a node restarts."""
    holders = [(each.key, each.incarnation, each.start, each.end) for each in plan.holders]
    return hashlib.sha256(repr((plan.model.weights, holders)).encode()).hexdigest()[:16]


def measured_seconds(nodes: Sequence[NodeState], plan: Plan) -> float | None:
    laps = [lap for node in nodes if node.id == plan.head for lap in node.lap_times]
    layout = layout_key(plan) if laps else ""
    return next((lap.seconds for lap in laps if lap.layout == layout), None)
