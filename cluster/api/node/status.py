"""The route `/cluster/status`."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict

from aiohttp import web

from cluster.api.dialect import Route, get
from cluster.api.fields import Json
from cluster.api.guests import status_for_guests
from cluster.api.node.figures import model_fields, per_second
from cluster.control.catalog import Catalog
from cluster.control.snapshot import Snapshot, why_unplaced
from cluster.peers.problems import PeerProblem, PeerProblems
from cluster.peers.roster import Roster
from cluster.protocol.caller import current_caller
from topology.cost import predict
from topology.left_out import left_out
from topology.membership import group_of
from topology.reconcile import deployments
from topology.state import Adapter, DeploymentStatus, Model, NodeState, Plan, StagePlan, StageReport

log = logging.getLogger(__name__)

Covered = Callable[[Sequence[NodeState], Plan], bool]


class StatusRoutes:
    def __init__(
        self, roster: Roster, catalog: Catalog, snapshot: Snapshot, problems: PeerProblems, covered: Covered
    ) -> None:
        self._roster = roster
        self._catalog = catalog
        self._snapshot = snapshot
        self._problems = problems
        self._covered = covered

    def routes(self) -> list[Route]:
        return [get("/cluster/status", self._serve, "Nodes, deployments and problems")]

    async def _serve(self, request: web.Request) -> web.Response:
        nodes = self._snapshot()
        adapters = sorted(self._catalog.adapters(), key=lambda adapter: adapter.name)
        listed = self._deployments(nodes)
        status = {
            "self": self._roster.id,
            "nodes": self._nodes(nodes),
            "deployments": listed,
            "adapters": [_adapter(adapter) for adapter in adapters],
            "problems": [asdict(problem) for problem in [*self._problems.current(), *_broken_links(nodes)]],
        }
        plans = {deployment.plan.id: deployment.plan for deployment in deployments(nodes)}
        for entry in listed:
            plan = plans.get(entry.get("plan", ""))
            if plan and any(node.id not in plan.nodes for node in nodes):
                # This runs the planner, which would hold up every answer's tokens.
                entry["left_out"] = await asyncio.to_thread(_left_out, nodes, plan)
        return web.json_response(status if current_caller().admin else status_for_guests(status))

    def _nodes(self, nodes: Sequence[NodeState]) -> list[Json]:
        listed = [_node(node, "alive", self._roster) for node in nodes]
        listed += [_node(node, "lost", self._roster) for node in self._roster.lost()]
        return sorted(listed, key=lambda node: (node["name"], node["id"]))

    def _deployments(self, nodes: Sequence[NodeState]) -> list[Json]:
        """Lists the running deployments, and the models that should have one."""
        listed = []
        for model in self._catalog.model_records():
            running = deployments(nodes, model.name)
            problem = why_unplaced(nodes, model)
            if running:
                for replica, each in enumerate(running):
                    listed.append(
                        _deployment(each, nodes, self._roster, self._covered) | {"replica": replica}
                    )
            elif problem:
                listed.append(_model(model, "standby" if problem.standby else "waiting", problem.text))
            elif not model.unloaded:
                listed.append(_model(model, "planning", "the cluster is settling"))
        return listed


def _broken_links(nodes: Sequence[NodeState]) -> list[PeerProblem]:
    """Lists the links that this node's peers lack. Its own are among its problems already."""
    remedy = (
        "No plan uses that link. Allow incoming TCP connections to the peer port in the firewall of node {}."
    )
    new = {peer for node in nodes for peer in node.doubts}
    return [
        PeerProblem("one-way", f"Node {one.name} can't reach node {other.name}.", remedy.format(other.name))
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
        "draining": node.draining,
        "version": node.version,
        "addresses": list(node.addresses),
        "devices": [
            {
                "name": device.name,
                "memory_budget": device.budget,
                "memory_used": device.used,
                "backend": device.backend,
                "kernels": device.kernels,
                "bytes_per_second": round(device.speed.q4) or None,
            }
            for device in node.devices
        ],
        "disk_free": node.disk_free,
        "warnings": list(node.warnings),
        "reaches": [peer.id for peer in peers],
        "links": [
            {
                "node_id": peer.id,
                "node": roster.name_of(peer.id),
                "round_trip_ms": _ms(peer.round_trip),
                "exchange_ms": _ms(peer.speed.delay),
                "bytes_per_second": round(peer.speed.bandwidth) or None,
            }
            for peer in peers
        ],
        "failures": [{"model": failure.model, "reason": failure.text} for failure in node.failures],
    }


def _adapter(adapter: Adapter) -> Json:
    return {"name": adapter.name, "model": adapter.model, "source": adapter.source, "routed": adapter.routed}


def _model(model: Model, state: str, reason: str) -> Json:
    return model_fields(model) | {
        "replica": 0,
        "state": state,
        "reason": reason,
        "layers": model.layers,
        "split": model.ask.split or "layers",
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
    parts = ((node.id, each) for node in nodes for each in node.deployments if each.plan.id == plan.id)
    reports = {(node, report.index): report for node, part in parts for report in part.stages}
    stages = [
        _stage(stage, [reports.get((each.node, index), StageReport(index)) for each in stage.holders], roster)
        for index, stage in enumerate(plan.stages)
    ]
    return _model(plan.model, "ready" if head.ready else "loading", plan.reason) | {
        "plan": plan.id,
        "split": "tensors" if plan.has_groups else "layers",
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


def _stage(stage: StagePlan, reports: Sequence[StageReport], roster: Roster) -> Json:
    """`reports` has one for each member. The leader runs the frames."""
    report = reports[0]
    members = [
        {"node": roster.name_of(each.node), "node_id": each.node, "device": each.device}
        for each in stage.holders
    ]
    return {
        "node": roster.name_of(stage.node),
        "node_id": stage.node,
        "device": stage.device,
        "members": members,
        "shares": [member.share / sum(m.share for m in stage.members) for member in stage.members] or [1],
        "start": stage.start,
        "end": stage.end,
        "memory": sum(each.memory for each in stage.holders),
        "loaded": min(each.loaded for each in reports),
        "frames": report.frames,
        "busy_seconds": report.busy_seconds,
        "age_seconds": report.age_seconds,
        "token_ms": _ms(report.token_seconds),
        "expert_cache": stage.expert_cache,
        "hit_rate": _hit_rate([report]),
    }


def _left_out(nodes: Sequence[NodeState], plan: Plan) -> list[Json]:
    try:
        reasons = left_out(nodes, group_of(nodes[0].follows, nodes), plan)
    except Exception as error:  # status is needed most when something is wrong
        log.debug("The planner failed on %s", plan.model.name, exc_info=True)
        reasons = {
            node.id: f"the planner failed with {error!r}" for node in nodes if node.id not in plan.nodes
        }
    names = {node.id: node.name for node in nodes}
    return [{"node": names[node], "node_id": node, "reason": reason} for node, reason in reasons.items()]


def _ms(seconds: float) -> float | None:
    return round(1000 * seconds, 3) if seconds else None


def _hit_rate(reports: Sequence[StageReport]) -> float | None:
    hits = sum(r.expert_hits for r in reports)
    misses = sum(r.expert_misses for r in reports)
    return round(hits / (hits + misses), 4) if hits + misses else None
