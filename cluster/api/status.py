"""The JSON of `/cluster/status`."""

from collections.abc import Sequence
from typing import Any

from cluster.peers.roster import Roster
from topology.cover import covered
from topology.reconcile import deployments
from topology.state import Holding, Model, NodeState, StageReport

Json = dict[str, Any]


def cluster_status(roster: Roster) -> Json:
    nodes = roster.nodes()
    states = [(node, "alive") for node in nodes] + [(node, "lost") for node in roster.lost()]
    listed = []
    for model in roster.models():
        running = [_deployment(holding, nodes, roster) for holding in deployments(nodes, model.name)]
        reason = roster.unplaced(model.name)
        listed += running or [
            _model(model, "waiting" if reason else "planning", reason or "the cluster is settling")
        ]
    return {
        "self": roster.id,
        "nodes": [_node(*pair) for pair in sorted(states, key=lambda pair: (pair[0].name, pair[0].id))],
        "deployments": listed,
    }


def _node(node: NodeState, state: str) -> Json:
    return {
        "id": node.id,
        "name": node.name,
        "state": state,
        "version": node.version,
        "addresses": list(node.addresses),
        "devices": [{"name": d.name, "memory_budget": d.budget, "memory_used": d.used} for d in node.devices],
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
        "covered": covered(nodes, plan),
        "pages": {"total": plan.pages, "used": head.pages_used, "cached": head.pages_cached},
        "stages": stages,
    }
