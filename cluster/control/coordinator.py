"""Carries out `topology.reconcile`'s decisions, while this node has its group's lowest id."""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from cluster.peers.roster import Roster
from cluster.protocol.errors import Interrupted
from cluster.protocol.node_api import NodeApi
from cluster.tasks import wait_at_most
from topology.membership import group_of
from topology.reconcile import HOLD_SECONDS, Deploy, Retire, Unplaced, decide, deployments
from topology.state import Model, ModelProblem, NodeState, Plan, PlanId

log = logging.getLogger(__name__)

TICK_SECONDS = 0.25
REST_SECONDS = 0.02  # changes come in bursts
PLANNING_SHARE = 0.1  # of the time, at most, while nothing needs to change
PATIENCE_SECONDS = 6  # for peers to agree on who is alive. It outlasts a heartbeat's timeout.
DRAIN_SECONDS = 10  # a change waits this long for an idle moment; then requests resume across it


class Coordinator:
    def __init__(self, roster: Roster, last_plans: dict[str, Plan]) -> None:
        """`last_plans` is kept up to date, and may start with those from before a restart."""
        self._roster = roster
        self._unplaced: tuple[ModelProblem, ...] = ()
        self._wanted_since: dict[str, tuple[object, float]] = {}  # for each model, a change and since when
        self._pondered = 0.0  # seconds of this round that led to no change
        self._last_plans = last_plans
        self._seen_running: set[str] = set()
        self._agreed_at = time.monotonic()

    def unplaced(self) -> tuple[ModelProblem, ...]:
        return self._unplaced

    async def run(self) -> None:
        while True:
            changed = self._roster.changed.next()
            notes = []
            self._pondered = 0
            if not self._roster.catalog.records():  # patience starts with the first model, not with the node
                self._agreed_at = time.monotonic()
            for model in self._roster.catalog.records():
                try:
                    verdict = await self._reconcile(model)
                    if verdict:
                        notes.append(ModelProblem(model.name, verdict.reason, verdict.standby, model.version))
                except Interrupted as error:
                    log.debug("Could not place %s yet: %s", model.name, error)
                    await asyncio.sleep(TICK_SECONDS)
            if set(notes) != set(self._unplaced):
                for note in set(notes) - set(self._unplaced):
                    log.warning("%s", note.text)
                self._unplaced = tuple(notes)
                self._roster.announce()
            await asyncio.sleep(min(max(REST_SECONDS, self._pondered / PLANNING_SHARE), 2 * TICK_SECONDS))
            await wait_at_most(changed, TICK_SECONDS)

    def _group(self, nodes: list[NodeState], first_placement: bool) -> list[NodeState] | None:
        """None if this node doesn't coordinate, or should wait for the membership to settle."""
        own = nodes[0]
        now = time.monotonic()
        group = group_of(own.id, nodes)
        unmet = {peer.id for node in nodes for peer in node.peers} - {node.id for node in nodes}
        settling = self._roster.settling() or bool(unmet)
        if own.follows != own.id or (len(group) == len(nodes) and not settling):
            self._agreed_at = now
        unsettled = len(group) < len(nodes) or (settling and first_placement) or self._roster.starting()
        if own.follows != own.id or (unsettled and now - self._agreed_at < PATIENCE_SECONDS):
            return None
        return group

    async def _reconcile(self, model: Model) -> Unplaced | None:
        nodes = self._roster.nodes()
        # Every node remembers the plan, since any may have to place its successor.
        for deployment in deployments(nodes, model.name)[:1]:
            self._last_plans[model.name] = deployment.plan
            self._seen_running.add(model.name)
        last = self._last_plans.get(model.name)
        group = self._group(nodes, first_placement=model.name not in self._seen_running)
        start = time.thread_time()
        step = decide(group, model, last) if group else None
        waited = self._waited(model, step)
        if not isinstance(step, Deploy | Retire) or waited < 0:
            self._pondered += time.thread_time() - start
            return step if isinstance(step, Unplaced) else None
        overdue = waited > DRAIN_SECONDS
        if isinstance(step, Retire):
            if self._may_end(step.plan, nodes, force := overdue and step.resumable):
                await self._roster.member(step.plan.head).release(step.plan.id, only_if_idle=not force)
                self._roster.changed.fire()
        elif step.replaces is None:
            await self._deploy(step.plan, None, force=False)
        elif self._may_end(step.replaces, nodes, force := overdue and step.replaces.model.serves_like(model)):
            await self._deploy(step.plan, step.replaces, force)
        return None

    def _waited(self, model: Model, step: Deploy | Retire | Unplaced | None) -> float:
        """Seconds since the step was due, which is negative while it is held. Any break starts it again."""
        now = time.monotonic()
        wanted = self._wanted_since.pop(model.name, None)
        if not isinstance(step, Deploy | Retire):
            return 0
        ending, held = (step.replaces, step.held) if isinstance(step, Deploy) else (step.plan, False)
        change = (ending and ending.id, held)
        since = wanted[1] if wanted and wanted[0] == change else now
        self._wanted_since[model.name] = change, since
        return now - since - HOLD_SECONDS * held

    def _may_end(self, plan: Plan, nodes: list[NodeState], force: bool) -> bool:
        return force or not any(h.active_requests for h in deployments(nodes) if h.plan.id == plan.id)

    async def _deploy(self, plan: Plan, old: Plan | None, force: bool) -> None:
        plan = replace(plan, id=PlanId(secrets.token_hex(8)))
        members = [self._roster.member(node) for node in plan.nodes]
        try:
            await _on_all(members, lambda member: member.reserve(plan, old.id if old else None))
            if old:
                await self._roster.member(old.head).release(old.id, only_if_idle=not force)
            self._roster.catalog.merge([replace(plan.model, adapter_bytes=0)])  # it is now settled
            await _on_all(members, lambda member: member.start(plan.id))
        except Interrupted:
            await asyncio.gather(*(member.release(plan.id) for member in members), return_exceptions=True)
            raise


async def _on_all(members: list[NodeApi], call: Callable[[NodeApi], Awaitable[None]]) -> None:
    """Lets every call finish before it raises, so that none lands after the clean-up."""
    for result in await asyncio.gather(*map(call, members), return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
