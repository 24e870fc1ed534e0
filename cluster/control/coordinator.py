"""Carries out `topology.replicas`'s decisions, while this node has its group's lowest id."""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from cluster.control.catalog import Catalog
from cluster.control.snapshot import Snapshot
from cluster.peers.roster import Roster
from cluster.protocol.errors import Interrupted
from cluster.protocol.node_api import NodeApi
from cluster.tasks import wait_at_most
from topology.draining import needs_draining_node
from topology.holds import Holds
from topology.membership import group_of
from topology.reconcile import Deploy, Retire, Unplaced, deployments
from topology.replicas import next_steps
from topology.state import Model, ModelProblem, NodeId, NodeState, Plan, PlanId

log = logging.getLogger(__name__)

TICK_SECONDS = 0.25
REST_SECONDS = 0.02  # changes come in bursts
PLANNING_SHARE = 0.1  # of the time, at most, while nothing needs to change
PATIENCE_SECONDS = 6  # for peers to agree on who is alive. It outlasts a heartbeat's timeout.
DRAIN_SECONDS = 10  # a change waits this long for an idle moment; then requests resume across it


class Coordinator:
    def __init__(
        self,
        roster: Roster,
        catalog: Catalog,
        snapshot: Snapshot,
        api_of: Callable[[NodeId], NodeApi],
        last_plans: dict[str, Plan],
    ) -> None:
        """It keeps `last_plans` up to date, which may start with those from before a restart."""
        self._roster = roster
        self._catalog = catalog
        self._snapshot = snapshot
        self._api_of = api_of
        self._last_plans = last_plans
        self._unplaced: tuple[ModelProblem, ...] = ()
        self._holds = Holds()
        self._fruitless_seconds = 0.0  # of planning in this round that led to no change
        self._faults: dict[str, str] = {}  # by model, for as long as planning it raises
        self._seen_running: set[str] = set()
        self._agreed_at = time.monotonic()

    def unplaced(self) -> tuple[ModelProblem, ...]:
        return self._unplaced

    def warnings(self) -> list[str]:
        return list(self._faults.values())

    async def run(self) -> None:
        while True:
            changed = self._roster.changed.next()
            self._fruitless_seconds = 0
            self._report(await self._reconcile_all())
            rest = max(REST_SECONDS, self._fruitless_seconds / PLANNING_SHARE)
            await asyncio.sleep(min(rest, 2 * TICK_SECONDS))
            await wait_at_most(changed, TICK_SECONDS)

    async def _reconcile_all(self) -> list[ModelProblem]:
        """Takes one step for each model, and returns the reasons for those that can't be placed."""
        models = self._catalog.model_records()
        if not models:  # patience starts with the first model, not with the node
            self._agreed_at = time.monotonic()
        problems = []
        faults = {}
        for model in models:
            try:
                unplaced = await self._reconcile(model)
            except Interrupted as error:
                log.debug("Could not place %s yet: %s", model.name, error)
                await asyncio.sleep(TICK_SECONDS)
                continue
            except Exception as error:  # a plan that works stays, and the other models go on
                text = faults[model.name] = f"The planner failed on {model.name}: {error!r}."
                if model.name not in self._faults:
                    log.exception("%s", text)
                unplaced = None if deployments(self._snapshot(), model.name) else Unplaced(text)
            if unplaced:
                problems.append(ModelProblem(model.name, unplaced.reason, unplaced.standby, model.version))
        self._faults = faults
        return problems

    def _report(self, problems: list[ModelProblem]) -> None:
        if set(problems) != set(self._unplaced):
            for problem in set(problems) - set(self._unplaced):
                log.warning("%s", problem.text)
            self._unplaced = tuple(problems)
            self._roster.announce()

    def _group(self, nodes: list[NodeState], first_placement: bool) -> list[NodeState] | None:
        """Returns the nodes to plan for, or None if this node doesn't coordinate or should wait for them."""
        own = nodes[0]
        now = time.monotonic()
        if own.follows != own.id:
            self._agreed_at = now
            return None
        group = group_of(own.id, nodes)
        agreed = len(group) == len(nodes)
        unmet = {peer.id for node in nodes for peer in node.peers} - {node.id for node in nodes}
        settling = self._roster.peer_just_joined() or bool(unmet)
        if agreed and not settling:
            self._agreed_at = now
        should_wait = not agreed or (settling and first_placement) or self._roster.starting()
        if should_wait and now - self._agreed_at < PATIENCE_SECONDS:
            return None
        return group

    async def _reconcile(self, model: Model) -> Unplaced | None:
        nodes = self._snapshot()
        running = deployments(nodes, model.name)
        if running:  # every node remembers the plan, since any may have to place its successor
            self._last_plans[model.name] = running[0].plan
            self._seen_running.add(model.name)
        group = self._group(nodes, first_placement=model.name not in self._seen_running)
        start = time.thread_time()
        steps = next_steps(group, model, self._last_plans.get(model.name)) if group else []
        changes = [step for step in steps if isinstance(step, Deploy | Retire)]
        now = time.monotonic()
        self._holds.observe(nodes, now)
        for step, waited in zip(changes, self._holds.overdue(model.name, changes, now), strict=True):
            if waited >= 0 and await self._take(step, model, nodes, overdue=waited > DRAIN_SECONDS):
                return None
        self._fruitless_seconds += time.thread_time() - start
        return next((step for step in steps if isinstance(step, Unplaced)), None)

    async def _take(self, step: Deploy | Retire, model: Model, nodes: list[NodeState], overdue: bool) -> bool:
        """Carries out the step and returns True, unless it must wait for an idle moment."""
        if isinstance(step, Retire):
            force = (overdue or needs_draining_node(step.plan, nodes)) and step.resumable
            if not (force or _is_idle(step.plan, nodes)):
                return False
            await self._release(step.plan, force)
            self._roster.changed.fire()
        elif step.replaces is None:
            await self._deploy(step.plan, None, force=False)
        else:
            urgent = overdue or needs_draining_node(step.replaces, nodes)
            force = urgent and step.replaces.model.serves_like(model)
            if not (force or _is_idle(step.replaces, nodes)):
                return False
            await self._deploy(replace(step.plan, cause=step.cause), step.replaces, force)
        return True

    async def _release(self, plan: Plan, force: bool) -> None:
        await self._api_of(plan.head).release(plan.id, only_if_idle=not force)

    async def _deploy(self, plan: Plan, old: Plan | None, force: bool) -> None:
        plan = replace(plan, id=PlanId(secrets.token_hex(8)))
        nodes = [self._api_of(node) for node in plan.nodes]
        try:
            await _on_all(nodes, lambda node: node.reserve(plan, old.id if old else None))
            if old:
                await self._release(old, force)
            self._catalog.model_list.merge([plan.model.unplanned])  # it is now settled
            await _on_all(nodes, lambda node: node.start(plan.id))
        except Exception:
            await asyncio.gather(*(node.release(plan.id) for node in nodes), return_exceptions=True)
            raise


def _is_idle(plan: Plan, nodes: list[NodeState]) -> bool:
    return not any(running.active_requests for running in deployments(nodes) if running.plan.id == plan.id)


async def _on_all(nodes: list[NodeApi], call: Callable[[NodeApi], Awaitable[None]]) -> None:
    """Calls every node. It lets all the calls finish before it raises, so that none lands after the clean-up."""
    for result in await asyncio.gather(*map(call, nodes), return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
