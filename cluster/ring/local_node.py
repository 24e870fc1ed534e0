"""The plans that this node takes part in. It alone says what its memory can hold."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from dataclasses import dataclass, replace

from cluster.machine.worker import Worker
from cluster.peers.roster import Roster
from cluster.protocol.errors import Interrupted
from cluster.protocol.frame import Frame
from cluster.protocol.job import Job, Token
from cluster.ring.deployment import Deployment
from cluster.ring.faults import NodeFault, OutOfMemory
from cluster.ring.loaded_layers import LoadedLayers
from topology.groups import leaders_of
from topology.memory import share
from topology.sizes import show_bytes
from topology.state import DeploymentStatus, Device, Model, ModelProblem, Plan, PlanId

log = logging.getLogger(__name__)

FIRST_RETRY_SECONDS = 10
LAST_RETRY_SECONDS = 600
SHORTAGE_SHARE = 0.7  # of what a device held when it ran out, which is its budget for a while
SHORTAGE_SECONDS = 600
KEEP_LAYERS_SECONDS = 15  # after a plan's end. It outlasts the coordinator's wait for its peers to agree.


@dataclass(frozen=True)
class _Failure:
    text: str
    version: int  # of the model's record: asking for it afresh is worth another try
    delay: float
    until: float


@dataclass(frozen=True)
class _Shortage:
    budget: int
    until: float


class LocalNode:
    """Implements `NodeApi` for this node. `model_records` gives the catalog's models."""

    def __init__(
        self,
        workers: Sequence[Worker],
        roster: Roster,
        model_records: Callable[[], Sequence[Model]],
        new_deployment: Callable[[Plan], Deployment],
        adapter_bytes: Callable[[str], int],
        tasks: asyncio.TaskGroup,
    ) -> None:
        """`adapter_bytes` gives what adapters and image encoders take of a device beyond the plans' reservations."""
        self._adapter_bytes = adapter_bytes
        self._workers = {worker.device.name: worker for worker in workers}
        self._roster = roster
        self._model_records = model_records
        self._new_deployment = new_deployment
        self._tasks = tasks
        self._layers = LoadedLayers(self._workers)
        self._deployments: dict[PlanId, Deployment] = {}
        self._failures: dict[str, _Failure] = {}  # by model
        self._shortages: dict[str, _Shortage] = {}  # by device
        self._closed = False

    def devices(self) -> tuple[Device, ...]:
        """Layers that wait for the next plan count as free, since any plan that needs their memory gets it."""
        theirs = [device for peer in self._roster.peers() for device in peer.devices]
        own = [worker.device for worker in self._workers.values()]
        used = self._memory_of([deployment.plan for deployment in self._running()])
        devices = []
        for device in own:
            budget = share(device, theirs + [other for other in own if other is not device]).budget
            shortage = self._shortages.get(device.name)
            if shortage and shortage.until > time.monotonic():
                budget = min(budget, shortage.budget)
            if self._workers[device.name].hang:  # planners of every release pass over a device with no memory
                budget = 0
            devices.append(replace(device, budget=budget, used=used[device.name]))
        return tuple(devices)

    def deployments(self) -> tuple[DeploymentStatus, ...]:
        return tuple(deployment.status() for deployment in self._running())

    def failures(self) -> tuple[ModelProblem, ...]:
        """A node whose devices all hang can load nothing."""
        hangs = [worker.hang for worker in self._workers.values()]
        if all(hangs):
            wanted = (model for model in self._model_records() if not model.unloaded)
            return tuple(ModelProblem(model.name, f"{'; '.join(hangs)}.") for model in wanted)
        versions = {model.name: model.version for model in self._model_records()}
        return tuple(
            ModelProblem(model, failure.text)
            for model, failure in self._failures.items()
            if failure.until > time.monotonic() and failure.version == versions.get(model)
        )

    def warnings(self) -> list[str]:
        hangs = (worker.hang for worker in self._workers.values() if worker.hang)
        left_out = [
            f"Its {hang}. It is left out until it responds, or the node is restarted." for hang in hangs
        ]
        return [*left_out, *self._layers.warnings()]

    def review_devices(self) -> None:
        """Ends the plans that use a device which hangs, and tells the peers what this node offers now."""
        for deployment in self._live():
            for stage in deployment.plan.holders:
                if stage.node == self._roster.id and self._workers[stage.device].hang:
                    deployment.end(f"on node {self._roster.name}, {self._workers[stage.device].hang}")
        self._roster.announce()

    async def reserve(self, plan: Plan, replaces: PlanId | None) -> None:
        if self._closed:
            raise Interrupted("it is stopping")
        staying = [deployment.plan for deployment in self._live() if deployment.plan.id != replaces]
        if any(other.model.name == plan.model.name for other in staying):
            raise Interrupted(f"it holds another plan for {plan.model.name}")
        leaders = leaders_of(staying)
        leader = leaders_of([plan]).get(self._roster.id)
        if leader and leaders.get(self._roster.id, leader) != leader:
            raise Interrupted("it is in a group with another leader")
        for stage in plan.holders:
            if not self._roster.is_alive(stage.node, stage.incarnation):
                raise Interrupted(f"it can't reach node {self._roster.name_of(stage.node)}")
        asked = self._memory_of([plan])
        needed = self._memory_of([plan, *staying])
        for device in self.devices():
            if asked[device.name] and needed[device.name] > device.budget:
                raise Interrupted(
                    f"{device.name} would need {show_bytes(needed[device.name])}, over its budget"
                )
        deployment = self._new_deployment(plan)
        self._deployments[plan.id] = deployment
        self._tasks.create_task(self._supervise(deployment))

    async def start(self, plan: PlanId) -> None:
        deployment = self._find(plan)
        for other in self._live():
            if other is not deployment and other.plan.model.name == deployment.plan.model.name:
                other.end("a new plan replaced it")
        deployment.start(self._layers)
        self.make_room()
        self._roster.announce()

    async def release(self, plan: PlanId, only_if_idle: bool = False) -> None:
        deployment = self._deployments.get(plan)
        if deployment:
            if only_if_idle and deployment.head and deployment.head.active_requests:
                raise Interrupted("the deployment is busy")
            deployment.end("its coordinator released it")

    async def feed(self, plan: PlanId, stage: int, frames: AsyncIterator[Frame]) -> None:
        await self._find(plan).feed(stage, frames)

    def generate(self, plan: PlanId, job: Job) -> AsyncGenerator[Token, None]:
        return self._find(plan).generate(job)

    def note_failure(self, model: str, text: str) -> None:
        """Keeps this node out of the model's plans, for twice as long each time."""
        last = self._failures.get(model)
        version = next((known.version for known in self._model_records() if known.name == model), 0)
        delay = min(2 * last.delay, LAST_RETRY_SECONDS) if last else FIRST_RETRY_SECONDS
        self._failures[model] = _Failure(f"{text.rstrip('.')}.", version, delay, time.monotonic() + delay)
        log.error("Can't load %s: %s. Trying again in %d s.", model, text, delay)

    def make_room(self) -> None:
        """Frees the layers of ended plans wherever they would put a device over its budget."""
        live = {deployment.plan.id for deployment in self._live()}
        for device in self.devices():
            room = device.budget - self._adapter_bytes(device.name)
            for plan in self._layers.plans_on(device.name):
                if plan not in live and self._layers.memory(device.name) > room:
                    self._layers.free(plan)

    def close(self) -> None:
        self._closed = True
        for deployment in self._live():
            deployment.end(f"node {self._roster.name} is stopping")
        self._roster.changed.fire()

    def _live(self) -> list[Deployment]:
        return [deployment for deployment in self._deployments.values() if not deployment.end_reason]

    def _running(self) -> list[Deployment]:
        return [deployment for deployment in self._live() if deployment.started.is_set()]

    def _find(self, plan: PlanId) -> Deployment:
        deployment = self._deployments.get(plan)
        if deployment is None or deployment.end_reason:
            raise Interrupted(deployment.end_reason if deployment else "the plan has ended")
        return deployment

    def _memory_of(self, plans: Sequence[Plan]) -> dict[str, int]:
        stages = [stage for plan in plans for stage in plan.holders if stage.node == self._roster.id]
        return {name: sum(stage.memory for stage in stages if stage.device == name) for name in self._workers}

    async def _supervise(self, deployment: Deployment) -> None:
        plan = deployment.plan
        try:
            sound = await self._run(deployment)
            if deployment.started.is_set():
                log.info("The plan for %s ended: %s", plan.model.name, deployment.end_reason)
            if sound:
                await self._wait_for_successor(plan)
        finally:
            self._layers.free(plan.id)

    async def _run(self, deployment: Deployment) -> bool:
        """Runs the deployment to its end. Returns False if the cause was this node's own fault."""
        name = deployment.plan.model.name
        try:
            await deployment.run(on_loaded=functools.partial(self._loaded, name))
        except Interrupted as error:
            deployment.end(str(error))
            return True
        except NodeFault as error:
            self.note_failure(name, str(error))
        except OutOfMemory as error:
            held = self._memory_of([deployment.plan, *(other.plan for other in self._live())])
            budget = int(SHORTAGE_SHARE * held[error.device])
            self._shortages[error.device] = _Shortage(budget, time.monotonic() + SHORTAGE_SECONDS)
            log.warning("%s. Its budget is %s for now.", error, show_bytes(budget))
        except Exception as error:  # our own bug: it costs the plan, and the daemon goes on
            log.exception("The deployment of %s crashed", name)
            self.note_failure(name, f"it crashed with {error!r}")
        finally:
            deployment.end("this node is stopping")
            del self._deployments[deployment.plan.id]
            self._roster.announce()
        return False

    async def _wait_for_successor(self, ended: Plan) -> None:
        """Keeps an ended plan's layers for as long as the model's next plan may want them."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(KEEP_LAYERS_SECONDS):
                while self._layers.holds(ended.id) and self._expects_successor(ended):
                    await self._roster.changed.next().wait()

    def _expects_successor(self, ended: Plan) -> bool:
        name = ended.model.name
        if self._closed or any(model.name == name and model.unloaded for model in self._model_records()):
            return False
        # A successor has come if one runs here, or if one runs elsewhere and leaves this node out.
        if any(deployment.plan.model.name == name for deployment in self._running()):
            return False
        plans = [status.plan for peer in self._roster.peers() for status in peer.deployments]
        successors = (plan for plan in plans if (plan.model.name, plan.replica) == (name, ended.replica))
        return all(self._roster.id in plan.nodes for plan in successors)

    def _loaded(self, model: str) -> None:
        self._failures.pop(model, None)
        self._roster.announce()
