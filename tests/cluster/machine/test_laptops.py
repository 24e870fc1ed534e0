"""Performance cores, and staying awake."""

import asyncio
import contextlib
import os
import platform
import struct
import subprocess
import time
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from cluster.machine import awake, cores
from cluster.machine.limits import usable_cores
from tests.support.states import model, nodes, offered, running
from topology.placement import place

CPUS = "sys/devices/system/cpu"


@pytest.fixture
def allowed(monkeypatch):
    """The CPUs that this process may use, of ten."""
    cpus = list(range(10))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 10)
    monkeypatch.setattr(psutil, "Process", lambda: SimpleNamespace(cpu_affinity=lambda: cpus))
    return cpus


@pytest.mark.parametrize(
    "files",
    [
        {"sys/devices/cpu_atom/cpus": "6-8,9\n"},
        {
            f"{CPUS}/cpu{cpu}/cpu_capacity": str(size)
            for cpu, size in enumerate([1024] * 2 + [820] * 4 + [380] * 4)
        },
    ],
)
def test_linux_counts_efficiency_cores_only_if_there_are_no_others(tmp_path, monkeypatch, allowed, files):
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    assert usable_cores(tmp_path) == 10
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == 6
    allowed[:] = [7, 8, 9]
    assert usable_cores(tmp_path) == 3


def test_a_mac_counts_its_performance_cores(tmp_path, monkeypatch, allowed):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    answers = {"hw.perflevel0.physicalcpu": b"4\n"}
    monkeypatch.setattr(subprocess, "run", lambda command, **_: SimpleNamespace(stdout=answers[command[-1]]))
    assert usable_cores(tmp_path) == 4


def test_windows_counts_the_cores_of_its_highest_class(tmp_path, monkeypatch, allowed):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    records = b"".join(struct.pack("<IIBB38x", 0, 48, 0, kind) for kind in [1] * 4 + [0] * 6)
    monkeypatch.setattr(cores, "_windows_core_records", lambda: records)
    assert usable_cores(tmp_path) == 4


def ring(idle_seconds):
    """Three nodes, of which the first two hold a model."""
    states = running(nodes(800, 800, 1), place(offered(800, 800), model()))
    return [
        replace(
            node, deployments=tuple(replace(each, idle_seconds=idle_seconds) for each in node.deployments)
        )
        for node in states
    ]


def test_every_stage_and_the_entry_node_count_as_answering():
    head, stage, outsider = ring(idle_seconds=0)
    assert awake.is_answering([head, stage]) and awake.is_answering([stage, head])
    assert not awake.is_answering([outsider, head, stage])
    assert awake.is_answering([replace(outsider, awaited=("m",)), head, stage])
    assert not awake.is_answering(ring(idle_seconds=2 * awake.LINGER_SECONDS))


async def test_windows_stays_awake_only_while_it_answers(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    monkeypatch.setattr(awake, "POLL_SECONDS", 0)
    states = asyncio.Queue()
    monkeypatch.setattr(awake, "_set_execution_state", states.put_nowait)
    cluster = ring(idle_seconds=0)
    chore = asyncio.create_task(awake.keep_awake(lambda: cluster))
    assert await states.get() == 0x80000001
    cluster[:] = ring(idle_seconds=999)
    assert await states.get() == 0x80000000
    chore.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await chore


@pytest.mark.parametrize(("system", "program"), [("Darwin", "caffeinate"), ("Linux", "systemd-inhibit")])
def test_an_inhibitor_runs_for_as_long_as_it_is_needed(tmp_path, monkeypatch, system, program):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(awake, "SYSTEMD", tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    started = tmp_path / "started"
    (tmp_path / program).write_text(
        f"#!/bin/sh\necho $$ > {started}.new\nmv {started}.new {started}\nexec cat\n"
    )
    (tmp_path / program).chmod(0o755)
    with awake.staying_awake():
        while not started.exists():
            time.sleep(0.01)
        inhibitor = psutil.Process(int(started.read_text()))
        assert inhibitor.is_running()
    assert not inhibitor.is_running()
