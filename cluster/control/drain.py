"""Hands this node's layers and KV to the other nodes, so that it can leave."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from cluster.control.snapshot import Snapshot
from cluster.peers.roster import Roster
from topology.draining import handover, plans_on
from topology.reconcile import deployments
from topology.state import Plan

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Drained:
    plans: tuple[Plan, ...]  # those that have taken over from this node
    problems: tuple[str, ...]  # why it can't leave


class Drainer:
    def __init__(
        self, roster: Roster, snapshot: Snapshot, send_kv: Callable[[Plan], Awaitable[None]]
    ) -> None:
        """`send_kv` gives a plan's nodes the stored KV of their layers."""
        self._roster = roster
        self._snapshot = snapshot
        self._send_kv = send_kv
        self._held: set[str] = set()  # the models of which it has had layers since it began to drain
        self.is_draining = False

    def is_computing(self) -> bool:
        """Says whether any node's answer is running on this node's layers."""
        nodes = self._snapshot()
        return any(each.active_requests for each in deployments(nodes) if nodes[0].id in each.plan.nodes)

    async def drain(self) -> Drained:
        """Returns once all that can move has moved. If the caller leaves, the layers still move."""
        if not self.is_draining:
            log.info("Draining: this node hands its layers to the others")
            self.is_draining = True
            self._roster.announce()
        problems = await self._wait_for_handover()
        nodes = self._snapshot()
        elsewhere = [each.plan for each in deployments(nodes) if nodes[0].id not in each.plan.nodes]
        for plan in elsewhere:
            await self._send_kv(plan)
        for problem in problems:
            log.warning("%s", problem)
        return Drained(tuple(plan for plan in elsewhere if plan.model.name in self._held), problems)

    def resume(self) -> None:
        if self.is_draining:
            log.info("Resuming: this node offers its memory again")
            self.is_draining = False
            self._held.clear()
            self._roster.announce()

    async def _wait_for_handover(self) -> tuple[str, ...]:
        """Returns the problems that remain once no model is on the move."""
        while self.is_draining:
            nodes = self._snapshot()
            self._held.update(plan.model.name for plan in plans_on(nodes, nodes[0]))
            progress = await asyncio.to_thread(handover, nodes, set(self._held))  # it runs the planner
            # A node that has only just joined is not planned for yet, and may have the room that is missing.
            may_change = bool(progress.problems) and self._roster.peer_just_joined()
            if not progress.moving and not may_change:
                return progress.problems
            await asyncio.sleep(POLL_SECONDS)
        return ()
