"""Lists, checks and times one backend's devices."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass

from cluster.machine.choice import child
from cluster.machine.choice.child import Outcome
from cluster.machine.choice.process import CallFailed, CallHung, TrialProcess
from cluster.machine.choice.store import TrialStore, trial_key
from engines.backends.interface import Accelerator, Measurement
from engines.backends.libraries import Library

log = logging.getLogger(__name__)

OPEN_SECONDS = 120  # Metal compiles its kernels as it starts
TRIAL_SECONDS = 300  # CUDA and Vulkan compile each at its first use
# For how long an outcome is remembered. An error or a crash may be a busy device's, and is not remembered.
SETTLED_SECONDS = 30 * 24 * 3600
DOUBTFUL_SECONDS = 3600  # a hang, or a timing that another program disturbed
_SOFTWARE = re.compile("llvmpipe|lavapipe|swiftshader|basic render", re.IGNORECASE)


@dataclass(frozen=True)
class Passed:
    backend: str
    device: str
    speed: Measurement
    accelerator: Accelerator | None = None  # None for the CPU


@dataclass(frozen=True)
class Failed:
    backend: str
    device: str  # empty if the backend couldn't list its devices
    fault: str

    @property
    def warning(self) -> str:
        subject = f"{self.device} on {self.backend}" if self.device else f"The {self.backend} backend"
        return f"{subject} is left out: {self.fault.rstrip('.')}."


class Trials:
    """Collects what the trials find. They run one at a time, or they would disturb each other's timing."""

    def __init__(self, store: TrialStore, threads: int, insists: bool) -> None:
        """With `insists`, a failure that is remembered is tried again."""
        self._store = store
        self._threads = threads
        self._insists = insists
        self._process = TrialProcess()
        self.listed: list[str] = []
        self.failed: list[Failed] = []

    async def of_gpus(self, library: Library, named: Sequence[str]) -> list[Passed]:
        """Tries the named GPUs or, if none are named, all that are real hardware."""
        try:
            devices = await self._list(library)
            found = [
                await self._of_gpu(library, name, name in named)
                for name in devices
                if _is_wanted(name, named)
            ]
        finally:
            await self._process.close()
        return [passed for passed in found if passed]

    async def of_cpu(self, library: Library) -> Passed | None:
        try:
            return await self._try(library, "cpu", None)
        finally:
            await self._process.close()

    async def _list(self, library: Library) -> list[str]:
        try:
            devices = await self._process.call(OPEN_SECONDS, child.list_devices, library)
        except CallFailed as error:
            self.failed.append(Failed(library.backend, "", str(error)))
            return []
        self.listed += devices
        return devices

    async def _of_gpu(self, library: Library, device: str, is_named: bool) -> Passed | None:
        try:
            accelerator = await self._process.call(OPEN_SECONDS, child.describe, library, device)
        except CallFailed as error:
            self.failed.append(Failed(library.backend, device, str(error)))
            return None
        if _SOFTWARE.search(accelerator.description) and not is_named:
            log.info(
                "%s is %s, in software. It is used only if --device names it.",
                device,
                accelerator.description,
            )
            return None
        return await self._try(library, device, accelerator)

    async def _try(self, library: Library, device: str, accelerator: Accelerator | None) -> Passed | None:
        key = trial_key(library, device, accelerator, self._threads)
        outcome = self._store.get(key)
        if outcome is None or (outcome.fault and self._insists):
            outcome = await self._run(library, device, key)
        if outcome.speed:
            return Passed(library.backend, device, outcome.speed, accelerator)
        self.failed.append(Failed(library.backend, device, outcome.fault))
        return None

    async def _run(self, library: Library, device: str, key: str) -> Outcome:
        title = f"{device} on {library.backend}"
        log.info("Checking and timing %s", title)
        try:
            outcome = await self._process.call(
                TRIAL_SECONDS, child.try_device, library, device, self._threads
            )
        except CallFailed as error:
            outcome = Outcome(fault=str(error))
            if isinstance(error, CallHung):
                self._store.put(key, title, outcome, DOUBTFUL_SECONDS)
            return outcome
        if outcome.fault:
            await self._process.close()  # after some errors, CUDA refuses all further work
        if outcome.wrong or outcome.speed:
            is_doubtful = outcome.speed and outcome.speed.disturbed
            self._store.put(key, title, outcome, DOUBTFUL_SECONDS if is_doubtful else SETTLED_SECONDS)
        return outcome


def _is_wanted(device: str, named: Sequence[str]) -> bool:
    return device != "cpu" and (device in named or not named)
