"""A first guess at whether a model fits and how fast it runs, from its size alone. `preview.py` has the real plan."""

from collections.abc import Sequence
from dataclasses import dataclass

from topology.cost import TOKEN_SECONDS
from topology.placement import offers
from topology.reconcile import deployments
from topology.state import NodeState

BEYOND_WEIGHTS = 0.15  # KV for a short context and working space, as a share of the weights
LEAST_BEYOND_BYTES = 128 << 20


@dataclass(frozen=True)
class Estimate:
    fits: bool
    token_seconds: float | None = None


def estimate(nodes: Sequence[NodeState], weights: int, read_share: float, is_q4: bool) -> Estimate:
    """Fills the fastest devices first, as if the model had the cluster to itself.

    `read_share` is the share of the weights that one token reads.
    """
    offered = offers(nodes, *(each.plan.model.name for each in deployments(nodes)))
    needed = weights + max(LEAST_BEYOND_BYTES, BEYOND_WEIGHTS * weights)
    if needed > sum(offer.free for offer in offered):
        return Estimate(fits=False)
    seconds = TOKEN_SECONDS
    left = needed
    for offer in sorted(offered, key=lambda offer: -offer.device.speed.q4):
        held = min(left, offer.free)
        rate = offer.device.speed.q4 if is_q4 else offer.device.speed.q8
        if held and not rate:
            return Estimate(fits=True)
        if held:
            seconds += held / needed * weights * read_share / rate
        left -= held
    return Estimate(fits=True, token_seconds=seconds)
