"""Divides a group's nodes among a model's replicas. No node serves two of them.

A replica is planned like any other deployment, on a view of the group in which only its own pool has devices.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from topology.adapters import with_adapters
from topology.layers import as_planned_by
from topology.placement import fits, offers
from topology.reconcile import deployments
from topology.settling import settle
from topology.state import Model, NodeId, NodeState, Plan

Pool = list[NodeState]


def confined(group: Sequence[NodeState], pool: Pool) -> list[NodeState]:
    """The group, with no devices outside the pool. The other nodes' doubts and requests still count."""
    inside = {node.id for node in pool}
    return [node if node.id in inside else replace(node, devices=()) for node in group]


def view_of(group: Sequence[NodeState], plan: Plan) -> Sequence[NodeState]:
    """The group as a running replica is planned: with its pool's devices, and without the other replicas."""
    others = [each.plan for each in deployments(group, plan.model.name) if each.plan.id != plan.id]
    if not others:
        return group
    plans = sorted([plan, *others], key=lambda each: (each.replica, each.id))
    pools = [members(group, each.nodes) for each in plans]
    _deal(unused(group, plans), pools)
    hidden = {other.id for other in others}
    return [
        replace(node, deployments=tuple(each for each in node.deployments if each.plan.id not in hidden))
        for node in confined(group, pools[plans.index(plan)])
    ]


def members(nodes: Sequence[NodeState], ids: Collection[NodeId]) -> Pool:
    return [node for node in nodes if node.id in ids]


def unused(nodes: Sequence[NodeState], plans: Sequence[Plan]) -> Pool:
    """The nodes that have no stage in any of the plans."""
    taken = {node for plan in plans for node in plan.nodes}
    return [node for node in nodes if node.id not in taken]


def divide(group: Sequence[NodeState], nodes: Sequence[NodeState], model: Model, most: int) -> list[Pool]:
    """Divides `nodes` into as many pools as each hold the whole model, up to `most`. The smallest comes first."""
    planned = with_adapters(group, as_planned_by(group, model.unplanned))
    for count in range(min(most, len(nodes)), 0, -1):
        pools: list[Pool] = [[] for _ in range(count)]
        _deal(nodes, pools)
        pools.sort(key=_budget)
        if all(_holds(pool, planned) for pool in pools):
            return pools
    return []


def _holds(pool: Pool, model: Model) -> bool:
    offered = offers(pool, model.name)
    return fits(offered, settle(offered, model))


def _deal(nodes: Sequence[NodeState], pools: list[Pool]) -> None:
    """Gives each node, the largest first, to the pool with the least memory. Budgets change less than free bytes."""
    for node in sorted(nodes, key=lambda node: (-_budget([node]), node.id)):
        min(pools, key=_budget).append(node)


def _budget(pool: Pool) -> int:
    return sum(device.budget for node in pool for device in node.devices)
