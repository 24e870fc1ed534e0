"""The JSON of `/cluster/status`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from cluster.peers.problems import Problem, Problems
from cluster.peers.roster import Roster
from topology.cover import covered
from topology.membership import group_of
from topology.reconcile import deployments
from topology.state import Holding, Model, NodeState, StageReport

Json = dict[str, Any]


def cluster_status(roster: Roster, problems: Problems) -> Json:
    nodes = roster.nodes()
    states = [(node, "alive") for node in nodes] + [(node, "lost") for node in roster.lost()]
    listed = []
    for model in roster.catalog.records():
        if running := [_deployment(holding, nodes, roster) for holding in deployments(nodes, model.name)]:
            listed += running
        elif note := roster.unplaced(model.name):
            listed.append(_model(model, "standby" if note.standby else "waiting", note.text))
        elif not model.unloaded:
            listed.append(_model(model, "planning", "the cluster is settling"))
    return {
        "self": roster.id,
        "nodes": [_node(*pair) for pair in sorted(states, key=lambda pair: (pair[0].name, pair[0].id))],
        "deployments": listed,
        "problems": [asdict(problem) for problem in [*problems.current(), *_broken_links(nodes)]],
    }


def _broken_links(nodes: Sequence[NodeState]) -> list[Problem]:
    """Those that this node's peers lack. Its own are among its problems already."""
    remedy = (
        "No plan uses that link. Allow incoming TCP connections to the peer port in the firewall of node {}."
    )
    new = {peer for node in nodes for peer in node.doubts}
    return [
        Problem("one-way", f"Node {one.name} can't reach node {other.name}.", remedy.format(other.name))
        for one in nodes[1:]
        for other in nodes
        if not one.reaches(other.id) and not new & {one.id, other.id}
    ]


def _node(node: NodeState, state: str) -> Json:
    return {
        "id": node.id,
        "name": node.name,
        "state": state,
        "version": node.version,
        "addresses": list(node.addresses),
        "devices": [
            {"name": d.name, "memory_budget": d.budget, "memory_used": d.used, "kernels": d.kernels}
            for d in node.devices
        ],
        "disk_free": node.disk_free,
        "warnings": list(node.warnings),
        "reaches": sorted(peer.id for peer in node.peers) if state == "alive" else [],
        "failures": [{"model": note.model, "reason": note.text} for note in node.failures],
    }


def _model(model: Model, state: str, reason: str) -> Json:
    return {
        "model": model.name,
        "precision": model.precision or model.ask.precision or None,
        "engine": model.engine,
        "state": state,
        "reason": reason,
        "layers": model.layers,
        "context": model.context or model.ask.context or None,
        "active_requests": 0,
        "covered": False,
        "stages": [],
    }


def _deployment(head: Holding, nodes: Sequence[NodeState], roster: Roster) -> Json:
    plan = head.plan
    reports = {r.index: r for node in nodes for h in node.holdings if h.plan.id == plan.id for r in h.stages}
    stages = [
        {
            "node": roster.name_of(stage.node),
            "node_id": stage.node,
            "device": stage.device,
            "start": stage.start,
            "end": stage.end,
            "memory": stage.memory,
            "loaded": report.loaded,
            "frames": report.frames,
            "busy_seconds": report.busy_seconds,
            "age_seconds": report.age_seconds,
        }
        for index, stage in enumerate(plan.stages)
        for report in [reports.get(index, StageReport(index))]
    ]
    return _model(plan.model, "ready" if head.ready else "loading", plan.reason) | {
        "plan": plan.id,
        "active_requests": head.active_requests,
        "covered": covered(group_of(nodes[0].follows, nodes), plan),
        "pages": {"total": plan.pages, "used": head.pages_used, "cached": head.pages_cached},
        "stages": stages,
    }
