"""`/cluster/status`"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import asdict

from aiohttp import web

from cluster.api.dialect import Route, get
from cluster.api.fields import Json
from cluster.api.node.figures import model_fields, per_second
from cluster.peers.problems import Problem, Problems
from cluster.peers.roster import Roster
from topology.cost import predict
from topology.left_out import left_out
from topology.membership import group_of
from topology.reconcile import deployments
from topology.state import Adapter, DeploymentStatus, Model, NodeState, Plan, StageReport

Covered = Callable[[Sequence[NodeState], Plan], bool]


class Status:
    def __init__(self, roster: Roster, problems: Problems, covered: Covered) -> None:
        self._roster = roster
        self._problems = problems
        self._covered = covered

    def routes(self) -> list[Route]:
        return [get("/cluster/status", self._serve, "Nodes, deployments and problems")]

    async def _serve(self, request: web.Request) -> web.Response:
        nodes = self._roster.nodes()
        status = _status(nodes, self._roster, self._problems, self._covered)
        plans = {deployment.plan.id: deployment.plan for deployment in deployments(nodes)}
        for listed in status["deployments"]:
            plan = plans.get(listed.get("plan"))
            if plan and any(node.id not in plan.nodes for node in nodes):
                # This runs the planner, which would hold up every answer's tokens.
                listed["left_out"] = await asyncio.to_thread(_left_out, nodes, plan)
        return web.json_response(status)


def _status(nodes: Sequence[NodeState], roster: Roster, problems: Problems, covered: Covered) -> Json:
    states = [(node, "alive") for node in nodes] + [(node, "lost") for node in roster.lost()]
    listed = []
    for model in roster.catalog.records():
        running = [
            _deployment(deployment, nodes, roster, covered) for deployment in deployments(nodes, model.name)
        ]
        if running:
            listed += running
        elif note := roster.unplaced(model.name):
            listed.append(_model(model, "standby" if note.standby else "waiting", note.text))
        elif not model.unloaded:
            listed.append(_model(model, "planning", "the cluster is settling"))
    return {
        "self": roster.id,
        "nodes": [
            _node(*pair, roster) for pair in sorted(states, key=lambda pair: (pair[0].name, pair[0].id))
        ],
        "deployments": listed,
        "adapters": [
            _adapter(adapter) for adapter in sorted(roster.catalog.adapters(), key=lambda a: a.name)
        ],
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


def _node(node: NodeState, state: str, roster: Roster) -> Json:
    peers = sorted(node.peers, key=lambda peer: peer.id) if state == "alive" else []
    return {
        "id": node.id,
        "name": node.name,
        "state": state,
        "version": node.version,
        "addresses": list(node.addresses),
        "devices": [
            {
                "name": d.name,
                "memory_budget": d.budget,
                "memory_used": d.used,
                "kernels": d.kernels,
                "bytes_per_second": round(d.speed.q4) or None,
            }
            for d in node.devices
        ],
        "disk_free": node.disk_free,
        "warnings": list(node.warnings),
        "reaches": [peer.id for peer in peers],
        "links": [
            {"node_id": peer.id, "node": roster.name_of(peer.id), "round_trip_ms": _ms(peer.round_trip)}
            for peer in peers
        ],
        "failures": [{"model": note.model, "reason": note.text} for note in node.failures],
    }


def _adapter(adapter: Adapter) -> Json:
    return {"name": adapter.name, "model": adapter.model, "source": adapter.source, "routed": adapter.routed}


def _model(model: Model, state: str, reason: str) -> Json:
    return model_fields(model) | {
        "state": state,
        "reason": reason,
        "layers": model.layers,
        "active_requests": 0,
        "waiting_requests": 0,
        "covered": False,
        "predicted_tokens_per_second": None,
        "measured_tokens_per_second": None,
        "guessed": 0,
        "accepted": 0,
        "offloaded": False,
        "hit_rate": None,
        "left_out": [],
        "stages": [],
    }


def _deployment(head: DeploymentStatus, nodes: Sequence[NodeState], roster: Roster, covered: Covered) -> Json:
    plan = head.plan
    group = group_of(nodes[0].follows, nodes)
    reports = {
        r.index: r for node in nodes for h in node.deployments if h.plan.id == plan.id for r in h.stages
    }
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
            "token_ms": _ms(report.token_seconds),
            "expert_cache": stage.expert_cache,
            "hit_rate": _hit_rate([report]),
        }
        for index, stage in enumerate(plan.stages)
        for report in [reports.get(index, StageReport(index))]
    ]
    return _model(plan.model, "ready" if head.ready else "loading", plan.reason) | {
        "plan": plan.id,
        "active_requests": head.active_requests,
        "waiting_requests": head.waiting,
        "covered": covered(group, plan),
        "predicted_tokens_per_second": per_second(predict(nodes, plan)),
        "measured_tokens_per_second": per_second(head.lap_seconds),
        "guessed": head.draft_tokens,
        "accepted": head.accepted,
        "offloaded": plan.offloaded,
        "hit_rate": _hit_rate(list(reports.values())),
        "pages": {"total": plan.pages, "used": head.pages_used, "cached": head.pages_cached},
        "stages": stages,
    }


def _left_out(nodes: Sequence[NodeState], plan: Plan) -> list[Json]:
    reasons = left_out(nodes, group_of(nodes[0].follows, nodes), plan)
    names = {node.id: node.name for node in nodes}
    return [{"node": names[node], "node_id": node, "reason": reason} for node, reason in reasons.items()]


def _ms(seconds: float) -> float | None:
    return round(1000 * seconds, 3) if seconds else None


def _hit_rate(reports: Sequence[StageReport]) -> float | None:
    hits = sum(r.expert_hits for r in reports)
    misses = sum(r.expert_misses for r in reports)
    return round(hits / (hits + misses), 4) if hits + misses else None
