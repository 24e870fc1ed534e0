"""Times Ringlet as users run it: a daemon, and a client of its HTTP API."""

import contextlib
import http.client
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.gpu.checks import Checked
from benchmarks.gpu.deadline import Deadline
from benchmarks.gpu.rows import LABELS, SAMPLES, Figures
from benchmarks.llama_cpp import Work
from benchmarks.speed import our_speed
from cluster.cli.client import Client
from cluster.cli.launch import LOOPBACK, Daemon
from cluster.protocol.errors import SetupError

FLAGS = (*LOOPBACK, "--no-mdns", "--draft", "off", "--context", "1024")
LEAST_SECONDS = 15  # for it to be worth starting a daemon
LAST_WORDS = 600  # characters


def time_ringlet(gguf: Path, home: Path, target: Checked, deadline: Deadline) -> Figures:
    figures = Figures(f"Ringlet, {target.title}")
    if deadline.left < LEAST_SECONDS:
        figures.notes.append("there was no time left to run it")
        return figures
    flags = (*FLAGS, "--backend", target.backend, "--device", target.device, "--model", str(gguf))
    step = "loading"
    start = time.monotonic()
    with Daemon(home, *flags, environment={"HF_HUB_OFFLINE": "1"}) as node, _killed_at(node, deadline):
        try:
            _wait_until_loaded(node, deadline, figures)
            figures.notes.append(f"it started and loaded in {time.monotonic() - start:.0f} s")
            for index, (work, label) in enumerate(LABELS.items()):
                step = f"the row '{label}'"
                _sample(Client(node.url), work, deadline.share(1 / (len(LABELS) - index)), figures)
        except (SetupError, OSError, http.client.HTTPException) as error:
            problem = f"failed: {str(error)[-LAST_WORDS:]}" if deadline.left else "ran out of time"
            figures.notes.append(f"{step} {problem}")
    return figures


@contextlib.contextmanager
def _killed_at(node: Daemon, deadline: Deadline) -> Iterator[None]:
    """That ends any request which still waits for it."""
    timer = threading.Timer(deadline.left, node.process.kill)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _wait_until_loaded(node: Daemon, deadline: Deadline, figures: Figures) -> None:
    def look() -> dict | None:
        deployments = node.status()["deployments"]
        return next((each for each in deployments if each["state"] in ("ready", "waiting")), None)

    node.wait(lambda: "API" in node.log, "the daemon to start", deadline.left)
    deployment = node.wait(look, "the model", deadline.left)
    if deployment["state"] == "waiting":
        raise SetupError(deployment["reason"])
    if deployment["offloaded"]:
        figures.notes.append("its experts did not fit, and stayed on disk")


def _sample(client: Client, work: Work, deadline: Deadline, figures: Figures) -> None:
    """The first run builds graphs and kernels, so it counts only if there is no time for another."""
    speeds = []
    seconds = 0.0
    while not speeds or (len(speeds) <= SAMPLES and seconds < deadline.left):
        start = time.monotonic()
        speeds.append(our_speed(client, work))
        seconds = time.monotonic() - start
        figures.speeds[work] = speeds[1:] or speeds[:1]
    if len(speeds) == 1:
        figures.notes.append(f"the row '{LABELS[work]}' had no time to warm up")
