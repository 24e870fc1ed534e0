"""Decides which devices a node offers, and on which backend, from its flags and the trials."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass

from cluster.config.home import Home
from cluster.config.settings import Settings
from cluster.machine.choice.ranking import fastest_of_each, is_same_gpu, token_seconds
from cluster.machine.choice.store import TrialStore
from cluster.machine.choice.trials import Failed, Passed, Trials
from cluster.machine.gpus import driver_apis
from cluster.protocol.errors import SetupError
from engines.backends.devices import canonical_name, check_kernels, cpu_kernels, measure_cpu
from engines.backends.libraries import LIBRARIES, Library
from engines.backends.sizes import CORE, TORCH
from engines.errors import DeviceError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ChosenGpu:
    name: str
    backend: str
    other_names: tuple[str, ...]  # by which backends that lost know it
    beats_cpu: bool  # or the user named it


@dataclass(frozen=True)
class Choice:
    gpus: list[ChosenGpu]
    cpu_backend: str
    seen: list[str]  # every device that was listed or named, whether it is used or not
    failed: list[Failed]
    missed_gpus: bool  # no backend saw a GPU, although no flag kept them from looking


async def choose(settings: Settings, threads: int) -> Choice:
    """Starts no child process on a machine with the C core and no GPU that an installed library could reach."""
    check_kernels(settings.kernels)
    forced = TORCH if settings.kernels == "torch" else settings.backend
    named = [canonical_name(name) for name in settings.devices]
    libraries = _libraries(forced)
    store = TrialStore(Home.at(settings.home).cache)
    trials = Trials(store, threads, insists=bool(named) or forced != "auto")

    passed: list[Passed] = []
    for library in libraries:
        if _is_worth_listing(library, named):
            passed += await trials.of_gpus(library, named)
    _refuse_missing(named, trials, forced)
    fastest = fastest_of_each(passed)

    # The host's RAM behind a GPU stays on the C core, unless the CPU itself was asked for.
    is_cpu_forced = not fastest or "cpu" in named or settings.kernels == "torch"
    cpu_backend, cpu_trial = await _choose_cpu(forced if is_cpu_forced else "auto", trials)
    cpu_seconds = float("inf")
    if fastest and not named:
        speed = (
            cpu_trial.speed if cpu_trial else await asyncio.to_thread(measure_cpu, threads, settings.kernels)
        )
        cpu_seconds = token_seconds(speed)

    gpus = []
    for gpu in fastest:
        beats_cpu = token_seconds(gpu.speed) < cpu_seconds
        shares_ram = gpu.accelerator and gpu.accelerator.uuid is None
        if shares_ram and not beats_cpu and forced == "auto":
            log.info("%s is left out: it shares the CPU's memory, and is slower", gpu.device)
            continue
        other_names = tuple(other.device for other in passed if is_same_gpu(gpu, other))
        gpus.append(ChosenGpu(gpu.device, gpu.backend, other_names, beats_cpu))
    seen = [*trials.listed, *named]
    missed_gpus = not named and forced != CORE and set(seen) <= {"cpu"}
    return Choice(
        gpus=gpus, cpu_backend=cpu_backend, seen=seen, failed=trials.failed, missed_gpus=missed_gpus
    )


def _libraries(forced: str) -> list[Library]:
    """Returns the installed libraries that the flag allows. The C core needs none."""
    if forced == "auto":
        return [library for library in LIBRARIES.values() if library.folder()]
    if forced == CORE:
        if not cpu_kernels():
            raise SetupError("--backend core needs the C kernels. Install a C compiler, then Ringlet again")
        return []
    if not LIBRARIES[forced].folder():
        raise SetupError(
            f"--backend {forced} needs a library that is not installed. Add it with `pip install '.[{forced}]'` "
            "in Ringlet's repository, or for a GPU with the line that `ringlet doctor` prints"
        )
    return [LIBRARIES[forced]]


def _is_worth_listing(library: Library, named: Sequence[str]) -> bool:
    if not named:
        apis = driver_apis()
        return bool(apis and apis & library.gpu_apis())
    return any(name.partition(":")[0] in library.device_kinds for name in named) and bool(library.gpu_apis())


def _refuse_missing(named: Sequence[str], trials: Trials, forced: str) -> None:
    """Refuses a name that no backend has. If one couldn't list its devices, the name may be a dead one's."""
    known = list(dict.fromkeys(["cpu", *trials.listed]))
    missing = [name for name in named if name not in known]
    if missing and all(failed.device for failed in trials.failed):
        who = "this node" if forced == "auto" else f"the {forced} backend"
        raise DeviceError(
            f"there is no device {missing[0]!r}; {who} sees {', '.join(known)}. "
            "`ringlet doctor` says what a GPU needs"
        )


async def _choose_cpu(forced: str, trials: Trials) -> tuple[str, Passed | None]:
    """The C core and torch need no trial: one is built and tested with Ringlet, and the other is the oracle."""
    if forced in ("auto", CORE) and cpu_kernels():
        return CORE, None
    libraries = _libraries(forced)
    if [library.backend for library in libraries] == [TORCH]:
        return TORCH, None
    found = [await trials.of_cpu(library) for library in libraries]
    fastest = fastest_of_each(passed for passed in found if passed)
    if fastest:
        return fastest[0].backend, fastest[0]
    if forced != "auto":
        raise DeviceError(f"--backend {forced} can't run on this CPU: {trials.failed[-1].fault}")
    return TORCH, None
