"""Which devices a node offers, and on which backend."""

import json
import time
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from cluster.config.options import settings_from
from cluster.machine.choice import child, chooser, store, trials
from cluster.machine.choice.process import CallHung, TrialProcess
from cluster.protocol.errors import SetupError
from engines.backends.libraries import LIBRARIES
from engines.errors import DeviceError
from tests.support.gpus import GIB, Gpu, library
from tests.support.states import model, nodes, speed
from topology.reconcile import target

SLOT = "0000:01:00.0"


def count_trials(installed):
    return sum(kind == "trial" for kind, *_ in installed.calls)


def pass_time(monkeypatch, seconds):
    monkeypatch.setattr(store, "time", SimpleNamespace(time=lambda: time.time() + seconds))


def test_a_machine_without_a_gpu_starts_no_trial(machine, monkeypatch):
    monkeypatch.setattr(chooser, "driver_apis", set)
    monkeypatch.setattr(chooser, "measure_cpu", None)
    ggml = machine.install("ggml", {"cpu": Gpu(900)}, listing_error="it was asked")
    assert machine.start() == {"cpu": "core"}
    assert (ggml.calls, machine.warnings, machine.devices["cpu"].spare) == ([], [], False)


def test_the_faster_backend_wins_each_gpu(machine):
    machine.install("torch", {"cuda:0": Gpu(100), "cuda:1": Gpu(400)})
    machine.install("ggml", {"cuda:0": Gpu(300), "cuda:1": Gpu(300)})
    assert machine.start() == {"cuda:0": "ggml", "cuda:1": "torch", "cpu": "core"}
    assert machine.devices["cpu"].spare


@pytest.mark.parametrize(("address", "other"), [(SLOT, "0000:02:00.0"), ("", "")])
def test_one_gpu_under_two_names_is_offered_once(machine, address, other):
    machine.install("torch", {"cuda:0": Gpu(100, address=SLOT, description="Radeon RX 7600")})
    radeon = Gpu(300, address=address, description="Radeon RX 7600 (RADV NAVI33)")
    machine.install("ggml", {"vulkan:0": radeon, "vulkan:1": Gpu(address=other, description="Arc A770")})
    assert machine.start(memory="cuda:0=2G") == {"vulkan:0": "ggml", "vulkan:1": "ggml", "cpu": "core"}
    assert machine.devices["vulkan:0"].budget == 2 * GIB
    assert machine.start(device="cuda") == {"cuda:0": "torch"}


def test_a_gpu_that_is_slower_than_the_cpu_does_not_get_the_model(machine):
    machine.install("torch", {"cuda:0": Gpu(2)})
    assert machine.start() == {"cuda:0": "torch", "cpu": "core"}
    gpu = replace(machine.devices["cuda:0"], speed=speed(2))
    cpu = replace(machine.devices["cpu"], speed=speed(30))
    plan = target(nodes((gpu, cpu)), model(), None)
    assert [stage.device for stage in plan.stages] == ["cpu"]


def test_a_slower_gpu_in_the_hosts_memory_gives_way_to_the_cpu(machine):
    machine.install("ggml", {"vulkan:0": Gpu(12, shares_ram=True)})
    assert machine.start(memory="vulkan:0=1G") == {"cpu": "core"}
    assert machine.start(device="vulkan:0") == {"vulkan:0": "ggml"}


def test_a_software_device_is_used_only_when_named(machine):
    ggml = machine.install("ggml", {"vulkan:0": Gpu(description="llvmpipe (LLVM 15.0.6, 256 bits)")})
    assert machine.start() == {"cpu": "core"}
    assert (count_trials(ggml), machine.warnings) == (0, [])
    assert machine.start(device="vulkan") == {"vulkan:0": "ggml"}


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("no kernel", "no kernel image"), ("busy", "busy or unavailable"), ("wrong", "wrong result")],
)
def test_a_dead_gpu_is_dropped_with_the_reason(machine, fault, reason):
    machine.install("torch", {"cuda:0": Gpu(fault=fault), "cuda:1": Gpu()})
    assert list(machine.start(memory="cuda:0=1G")) == ["cuda:1", "cpu"]
    (warning,) = machine.warnings
    assert warning.startswith("cuda:0 on torch is left out: ") and reason in warning
    assert machine.start(device="cuda:0") == {"cpu": "core"}


def test_a_gpu_that_is_taken_just_after_its_trial_is_dropped(machine, monkeypatch):
    gpu = Gpu()
    machine.install("ggml", {"cuda:0": gpu})
    measure = chooser.measure_cpu
    monkeypatch.setattr(chooser, "measure_cpu", lambda *_: setattr(gpu, "fault", "busy") or measure())
    assert machine.start() == {"cpu": "core"}
    assert "busy" in machine.warnings[0] and not machine.devices["cpu"].spare


def test_a_library_that_cannot_list_leaves_the_others(machine):
    machine.install("torch", {"cuda:0": Gpu()})
    machine.install("ggml", {}, listing_error="this build of ggml is untested")
    assert machine.start() == {"cuda:0": "torch", "cpu": "core"}
    assert machine.warnings == ["The ggml backend is left out: this build of ggml is untested."]
    assert machine.start(device="vulkan:0") == {"cpu": "core"}


def test_a_pass_is_remembered_until_something_changes(machine, monkeypatch):
    gpu = Gpu()
    ggml = machine.install("ggml", {"cuda:0": gpu})
    changes = [
        lambda: setattr(gpu, "description", "Another GPU"),
        lambda: monkeypatch.setattr(store, "driver_facts", lambda: ["a new driver"]),
        lambda: monkeypatch.setattr(store, "__version__", "99"),
        lambda: monkeypatch.setenv("GGML_CUDA_FORCE_MMQ", "1"),
        lambda: monkeypatch.setattr(type(ggml), "native_files", lambda _: [machine.home / "libggml.so"]),
        lambda: (machine.home / "libggml.so").write_text("built again"),
        lambda: pass_time(monkeypatch, 2 * trials.SETTLED_SECONDS),
    ]
    machine.start()
    for count, change in enumerate(changes, 1):
        gpu.free -= 1
        machine.start()
        assert count_trials(ggml) == count
        change()
        machine.start()
        assert count_trials(ggml) == count + 1


@pytest.mark.parametrize(
    ("fault", "at_once", "next_day"),
    [("no kernel", True, True), ("hang", False, True), ("wrong", False, False)],
)
def test_only_a_wrong_result_is_held_against_a_gpu_for_long(machine, monkeypatch, fault, at_once, next_day):
    gpu = Gpu(fault=fault)
    machine.install("ggml", {"cuda:0": gpu})
    assert "cuda:0" not in machine.start()
    gpu.fault = ""
    assert ("cuda:0" in machine.start()) == at_once
    pass_time(monkeypatch, 24 * 3600)
    assert ("cuda:0" in machine.start()) == next_day
    assert "cuda:0" in machine.start(backend="ggml")


def test_a_damaged_file_of_trials_costs_only_another_trial(machine):
    ggml = machine.install("ggml", {"cuda:0": Gpu()})
    machine.start()
    path = machine.home / "cache/trials-1.json"
    stored = json.loads(path.read_text())
    ((key, record),) = stored["trials"].items()
    records = [3, {}, record | {"speed": "fast"}, record | {"speed": record["speed"] | {"q4": 0}}]
    texts = ["{", *(json.dumps({"format": 1, "trials": {key: each}}) for each in records)]
    for count, text in enumerate(texts, 2):
        path.write_text(text)
        assert machine.start()["cuda:0"] == "ggml"
        assert count_trials(ggml) == count


def test_the_flag_forces_a_backend(machine):
    machine.install("torch", {"cuda:0": Gpu(100)})
    machine.install("ggml", {"cuda:0": Gpu(300)})
    machine.install("mlx", {})
    assert machine.start(backend="torch") == {"cuda:0": "torch", "cpu": "core"}
    assert machine.start(kernels="torch") == {"cuda:0": "torch", "cpu": "torch"}
    assert machine.start(backend="core") == {"cpu": "core"}
    assert machine.start(backend="ggml", device="cpu") == {"cpu": "ggml"}
    assert machine.start(backend="mlx") == {"cpu": "mlx"}
    with pytest.raises(DeviceError, match="no device 'cuda:0'; the mlx backend sees cpu"):
        machine.start(backend="mlx", device="cuda:0")


def test_a_forced_backend_that_is_missing_or_broken_is_an_error(machine, monkeypatch):
    installed = machine.install("ggml", {"cpu": Gpu(fault="wrong")})
    with pytest.raises(DeviceError, match=r"--backend ggml can't run on this CPU: .*wrong result"):
        machine.start(backend="ggml")
    monkeypatch.setitem(LIBRARIES, "ggml", replace(installed, package="no_such_package"))
    with pytest.raises(SetupError, match=r"not installed.*\.\[ggml\]"):
        machine.start(backend="ggml")


def test_without_the_c_core_the_cpu_takes_the_fastest_library(machine, monkeypatch):
    monkeypatch.setattr(chooser, "cpu_kernels", list)
    machine.install("torch", {"cpu": Gpu(3)})
    assert machine.start() == {"cpu": "torch"}
    machine.install("ggml", {"cpu": Gpu(20)})
    assert machine.start() == {"cpu": "ggml"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "ggml", "kernels": "torch"}, "means --backend torch, not ggml"),
        ({"backend": "torch", "kernels": "avx2"}, "means --backend core, not torch"),
        ({"backend": "core", "device": ["cpu", "mps"]}, "only on the CPU"),
        ({"backend": "mlx", "device": "vulkan:0"}, "needs --backend ggml"),
        ({"backend": "abacus"}, "--backend: Input should be"),
    ],
)
def test_flags_that_contradict_each_other_are_refused(options, message):
    with pytest.raises(SetupError, match=message):
        settings_from(options)


def test_a_real_child_aborts_and_the_next_gpu_is_still_tried(machine, monkeypatch):
    monkeypatch.setattr(trials, "TrialProcess", TrialProcess)
    machine.install("ggml", {"cuda:0": Gpu(fault="abort"), "cuda:1": Gpu()})
    assert machine.start(backend="ggml") == {"cuda:1": "ggml", "cpu": "core"}
    (warning,) = machine.warnings
    assert "cuda:0 on ggml is left out: it crashed" in warning and "GGML_ASSERT(sound) failed" in warning


async def test_a_real_child_that_hangs_is_killed():
    hanging = library("ggml", {"cuda:0": Gpu(fault="hang")})
    before = set(psutil.Process().children())
    process = TrialProcess()
    assert await process.call(trials.OPEN_SECONDS, child.list_devices, hanging) == ["cpu", "cuda:0"]
    (started,) = set(psutil.Process().children()) - before
    with pytest.raises(CallHung, match="no answer"):
        await process.call(0.5, child.try_device, hanging, "cuda:0", 1)
    assert not started.is_running()
