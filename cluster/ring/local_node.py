"""The plans that this node takes part in. It alone says what its memory can hold."""

import asyncio
import contextlib
import functools
import gc
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from dataclasses import dataclass, replace

from cluster.adapters.loader import AdapterLoader
from cluster.machine.worker import Worker
from cluster.models.repository import ModelRepository
from cluster.peers.roster import Roster
from cluster.protocol.errors import Interrupted
from cluster.protocol.frame import Frame
from cluster.protocol.job import Job, Token
from cluster.ring.deployment import Deployment
from cluster.ring.stage import NodeFault, OutOfMemory
from engines.backends.devices import release_memory
from topology.memory import share
from topology.sizes import show_bytes
from topology.state import DeploymentStatus, Device, ModelProblem, Plan, PlanId

log = logging.getLogger(__name__)

FIRST_RETRY_SECONDS = 10
LAST_RETRY_SECONDS = 600
SHORTAGE_SHARE = 0.7  # of what a device held when it ran out, which is its budget for a while
SHORTAGE_SECONDS = 600


@dataclass(frozen=True)
class _Failure:
    text: str
    version: int  # of the model's record: asking for it afresh is worth another try
    delay: float
    until: float


class LocalNode:
    """This node, as a `Member`."""

    def __init__(
        self,
        workers: Sequence[Worker],
        repository: ModelRepository,
        roster: Roster,
        adapter_loader: AdapterLoader,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self._workers = {worker.device.name: worker for worker in workers}
        self._repository = repository
        self._roster = roster
        self._tasks = tasks
        self._adapter_loader = adapter_loader
        self._deployments: dict[PlanId, Deployment] = {}
        self._failures: dict[str, _Failure] = {}
        self._shortages: dict[str, tuple[int, float]] = {}  # a device's lowered budget, and until when
        self._closed = False

    def devices(self) -> tuple[Device, ...]:
        theirs = [device for peer in self._roster.peers() for device in peer.devices]
        own = [worker.device for worker in self._workers.values()]
        used = self._used([d.plan for d in self._live() if d.started.is_set()])
        devices = []
        for device in own:
            budget = share(device, theirs + [other for other in own if other is not device]).budget
            lowered, until = self._shortages.get(device.name, (0, 0))
            if until > time.monotonic():
                budget = min(budget, lowered)
            devices.append(replace(device, budget=budget, used=used[device.name]))
        return tuple(devices)

    def deployments(self) -> tuple[DeploymentStatus, ...]:
        return tuple(d.holding() for d in self._live() if d.started.is_set())

    def failures(self) -> tuple[ModelProblem, ...]:
        versions = {model.name: model.version for model in self._roster.catalog.records()}
        current = {
            m: f
            for m, f in self._failures.items()
            if f.until > time.monotonic() and f.version == versions.get(m)
        }
        return tuple(ModelProblem(model, failure.text) for model, failure in current.items())

    async def reserve(self, plan: Plan, replaces: PlanId | None) -> None:
        if self._closed:
            raise Interrupted("it is stopping")
        staying = [d.plan for d in self._live() if d.plan.id != replaces]
        if any(other.model.name == plan.model.name for other in staying):
            raise Interrupted(f"it holds another plan for {plan.model.name}")
        for stage in plan.stages:
            if not self._roster.is_alive(stage.node, stage.incarnation):
                raise Interrupted(f"it can't reach node {self._roster.name_of(stage.node)}")
        needed = self._used([plan, *staying])
        for device in self.devices():
            if self._used([plan])[device.name] and needed[device.name] > device.budget:
                raise Interrupted(
                    f"{device.name} would need {show_bytes(needed[device.name])}, over its budget"
                )
        deployment = self._deployments[plan.id] = Deployment(
            plan, self._workers, self._repository, self._roster, self._adapter_loader
        )
        self._tasks.create_task(self._keep(deployment))

    async def start(self, plan: PlanId) -> None:
        deployment = self._find(plan)
        for other in self._live():
            if other is not deployment and other.plan.model.name == deployment.plan.model.name:
                other.end("a new plan replaced it")
        deployment.started.set()
        self._roster.announce()

    async def release(self, plan: PlanId, only_if_idle: bool = False) -> None:
        deployment = self._deployments.get(plan)
        if deployment:
            if only_if_idle and deployment.head and deployment.head.active_requests:
                raise Interrupted("the deployment is busy")
            deployment.end("its coordinator released it")

    async def feed(self, plan: PlanId, stage: int, frames: AsyncIterator[Frame]) -> None:
        await self._find(plan).feed(stage, frames)

    async def generate(self, plan: PlanId, job: Job) -> AsyncGenerator[Token, None]:
        head = self._find(plan).head
        if head is None:
            raise Interrupted("this node is not the plan's head")
        async with contextlib.aclosing(head.generate(job)) as tokens:
            async for token in tokens:
                yield token

    def note_failure(self, model: str, text: str) -> None:
        """Keeps this node out of the model's plans, for twice as long each time."""
        last = self._failures.get(model)
        version = max(
            (known.version for known in self._roster.catalog.records() if known.name == model), default=0
        )
        delay = min(2 * last.delay, LAST_RETRY_SECONDS) if last else FIRST_RETRY_SECONDS
        self._failures[model] = _Failure(f"{text.rstrip('.')}.", version, delay, time.monotonic() + delay)
        log.error("Can't load %s: %s. Trying again in %d s.", model, text, delay)

    def close(self) -> None:
        self._closed = True
        for deployment in self._live():
            deployment.end(f"node {self._roster.name} is stopping")

    def _live(self) -> list[Deployment]:
        return [deployment for deployment in self._deployments.values() if not deployment.reason]

    def _find(self, plan: PlanId) -> Deployment:
        deployment = self._deployments.get(plan)
        if deployment is None or deployment.reason:
            raise Interrupted(deployment.reason if deployment else "the plan has ended")
        return deployment

    def _used(self, plans: Sequence[Plan]) -> dict[str, int]:
        stages = [stage for plan in plans for stage in plan.stages if stage.node == self._roster.id]
        return {name: sum(stage.memory for stage in stages if stage.device == name) for name in self._workers}

    async def _keep(self, deployment: Deployment) -> None:
        name = deployment.plan.model.name
        try:
            await deployment.run(on_loaded=functools.partial(self._loaded, name))
        except Interrupted as error:
            deployment.end(str(error))
        except NodeFault as error:
            self.note_failure(name, str(error))
        except OutOfMemory as error:
            held = self._used([deployment.plan, *(other.plan for other in self._live())])
            budget = int(SHORTAGE_SHARE * held[error.device])
            self._shortages[error.device] = budget, time.monotonic() + SHORTAGE_SECONDS
            log.warning("%s. Its budget is %s for now.", error, show_bytes(budget))
        except Exception as error:  # our own bug: it costs the plan, and the daemon goes on
            log.exception("The deployment of %s crashed", name)
            self.note_failure(name, f"it crashed with {error!r}")
        finally:
            deployment.end("this node is stopping")
            del self._deployments[deployment.plan.id]
            self._roster.announce()
        if deployment.started.is_set():
            log.info("The plan for %s ended: %s", name, deployment.reason)
            gc.collect()  # the tracebacks of its tasks hold the shards in cycles
            for stage in deployment.stages.values():
                with contextlib.suppress(RuntimeError):  # a device that has failed
                    await stage.worker.run(functools.partial(release_memory, stage.worker.device.name))

    def _loaded(self, model: str) -> None:
        self._failures.pop(model, None)
        self._roster.announce()
