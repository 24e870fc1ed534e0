"""Keeps a device's published speed true.

It is measured once, as the node starts. Only a figure that is in doubt is taken again, at an idle moment.
A running stage's own time never becomes the figure: it grows with the context, so the devices that are
in use would always look slower than those that are not.
"""

import asyncio
import logging
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from cluster.machine.worker import Worker
from topology.cost import stage_seconds
from topology.placement import Offer
from topology.readings import DOUBTFUL, Readings
from topology.reconcile import deployments
from topology.state import NodeState, Speed

log = logging.getLogger(__name__)

POLL_SECONDS = 1
IDLE_SECONDS = 2
PATIENCE_SECONDS = 600  # a reading that has waited so long for an idle moment goes between two frames


class SpeedMonitor:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._disturbed = False
        self._readings = Readings()
        self._due = time.monotonic()

    async def read(self) -> None:
        worker = self._worker
        try:
            measured = await worker.thread.run(worker.backend.measure)
        except (RuntimeError, MemoryError, OSError) as error:
            log.warning("Can't measure the speed of %s: %s", worker.device.name, error)
            self._disturbed = True
            self._readings.back_off()
        else:
            self._disturbed = measured.disturbed
            speed = Speed(
                q4=measured.q4,
                q8=measured.q8,
                dense=measured.dense,
                prompt=measured.prompt,
                layer_seconds=measured.layer_seconds,
            )
            self._readings.add(speed, time.monotonic())
            worker.device = replace(worker.device, speed=self._readings.speed)
        # Nodes that share a machine must not keep measuring at the same moment.
        self._due = time.monotonic() + self._readings.wait * random.uniform(0.7, 1.3)

    async def run(self, nodes: Callable[[], Sequence[NodeState]]) -> None:
        """Measures again whenever the speed is in doubt. `nodes` gives the live nodes, this one first."""
        while True:
            await asyncio.sleep(max(POLL_SECONDS, self._due - time.monotonic()))
            if self.wants_reading(nodes()):
                await self.read()

    def wants_reading(self, nodes: Sequence[NodeState]) -> bool:
        own = nodes[0]
        device = self._worker.device
        if not any(model.ask.placement == "auto" and not model.unloaded for model in own.models):
            return False
        # Nodes that share this device would be slowed by the reading, and would slow it.
        sharing = {node.id for node in nodes if any(device.pool == each.pool != "" for each in node.devices)}
        sharing.add(own.id)
        heads = [deployment for deployment in deployments(nodes) if sharing & set(deployment.plan.nodes)]
        in_doubt = self._disturbed or self._readings.in_doubt
        if any(not head.ready for head in heads):
            return False
        if any(head.idle_seconds < IDLE_SECONDS for head in heads):
            return in_doubt and time.monotonic() > self._due + PATIENCE_SECONDS
        return in_doubt or self._contradicted(own)

    def _contradicted(self, own: NodeState) -> bool:
        """Says whether a running stage's time is far from what the published speed predicts."""
        offer = Offer(own.id, own.incarnation, self._worker.device, 0)
        for deployment in own.deployments:
            for report in deployment.stages:
                stage = deployment.plan.stages[report.index]
                if stage.members or stage.device != offer.device.name or not report.token_seconds:
                    continue
                expected = stage_seconds(offer, deployment.plan.model, stage.layers)
                if not 1 / DOUBTFUL <= report.token_seconds / expected <= DOUBTFUL:
                    return True
        return False
