"""Carries out `topology.reconcile`'s decisions, while this node has its group's lowest id."""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from cluster.errors import Interrupted
from cluster.peers.roster import Roster
from cluster.pipeline.member import Member
from cluster.tasks import wait_at_most
from topology.membership import group_of
from topology.reconcile import Deploy, Retire, Unplaced, decide, deployments
from topology.state import Model, NodeState, Note, Plan, PlanId

log = logging.getLogger(__name__)

TICK_SECONDS = 0.25
PATIENCE_SECONDS = 6  # for peers to agree on who is alive. It outlasts a heartbeat's timeout.


class Coordinator:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._unplaced: dict[str, str] = {}
        self._last_plans: dict[str, Plan] = {}
        self._agreed_at = time.monotonic()

    def unplaced(self) -> tuple[Note, ...]:
        return tuple(Note(*item) for item in self._unplaced.items())

    async def run(self) -> None:
        while True:
            changed = self._roster.changed.next()
            unplaced = {}
            for model in self._roster.models():
                try:
                    if reason := await self._reconcile(model):
                        unplaced[model.name] = reason
                except Interrupted as error:
                    log.debug("Could not place %s yet: %s", model.name, error)
                    await asyncio.sleep(TICK_SECONDS)
            if unplaced != self._unplaced:
                for reason in set(unplaced.values()) - set(self._unplaced.values()):
                    log.warning("%s", reason)
                self._unplaced = unplaced
                self._roster.announce()
            await wait_at_most(changed, TICK_SECONDS)

    def _group(self, nodes: list[NodeState]) -> list[NodeState] | None:
        """None if this node doesn't coordinate, or should wait for the membership to settle."""
        own, now = nodes[0], time.monotonic()
        group = group_of(own.id, nodes)
        settled = len(group) == len(nodes) and not self._roster.settling()
        if settled or own.follows != own.id:
            self._agreed_at = now
        if own.follows != own.id or not (settled or now - self._agreed_at > PATIENCE_SECONDS):
            return None
        return group

    async def _reconcile(self, model: Model) -> str | None:
        """Gives the reason, if the model can't be placed."""
        nodes = self._roster.nodes()
        # Every node remembers the plan, since any may have to place its successor.
        for holding in deployments(nodes, model.name)[:1]:
            self._last_plans[model.name] = holding.plan
        if (group := self._group(nodes)) is None:
            return None
        match decide(group, model, self._last_plans.get(model.name)):
            case Deploy(plan, replaces):
                await self._deploy(plan, replaces)
            case Retire(plan):
                await self._roster.member(plan.head).release(plan.id, only_if_idle=True)
            case Unplaced(reason):
                return reason
        return None

    async def _deploy(self, plan: Plan, old: Plan | None) -> None:
        plan = replace(plan, id=PlanId(secrets.token_hex(8)))
        members = [self._roster.member(node) for node in plan.nodes]
        try:
            await _on_all(members, lambda member: member.reserve(plan, old.id if old else None))
            if old:
                await self._roster.member(old.head).release(old.id, only_if_idle=True)
            self._roster.merge([plan.model])  # its precision and context are now settled
            await _on_all(members, lambda member: member.start(plan.id))
        except Interrupted:
            await asyncio.gather(*(member.release(plan.id) for member in members), return_exceptions=True)
            raise


async def _on_all(members: list[Member], call: Callable[[Member], Awaitable[None]]) -> None:
    """Lets every call finish before it raises, so that none lands after the clean-up."""
    for result in await asyncio.gather(*map(call, members), return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
