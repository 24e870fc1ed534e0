"""Daemons forked from a process that has done their imports, which take longer than most tests.

Each is a process of its own, with its own sockets, signals and exit code, and runs `ringlet serve` from
its flags on. The README's test, the demo and the commands still start an interpreter afresh.
"""

import contextlib
import ctypes
import importlib
import multiprocessing.connection
import os
import runpy
import signal
import subprocess
import sys
import threading
from pathlib import Path

KEY = "the tests' cluster key"
NETNS = ("ip", "netns", "exec")
PRELOADED = "tests.support.preloaded"
_polling = threading.Lock()  # an exit code is read from a pipe, once


def prepare():
    """Before this, nothing is forked: a benchmark's daemons start as a user's do."""
    if sys.platform == "linux":
        Forked.context = multiprocessing.get_context("forkserver")
        Forked.context.set_forkserver_preload([PRELOADED])


class Forked:
    """The part of `subprocess.Popen` that the tests use."""

    context = None

    @classmethod
    def can_run_under(cls, prefix):
        return cls.context and (not prefix or tuple(prefix[:-1]) == NETNS)

    def __init__(self, prefix, arguments, environment, log):
        namespace = prefix[-1] if prefix else None
        self._process = self.context.Process(target=_serve, args=(namespace, arguments, environment, log))
        self._process.daemon = True
        with _polling:
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        with _polling:
            return self._process.exitcode

    def wait(self, timeout=None):
        if self.poll() is None and not multiprocessing.connection.wait([self._process.sentinel], timeout):
            raise subprocess.TimeoutExpired("ringlet serve", timeout)
        return self.poll()

    def send_signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            if self.poll() is None:
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _serve(namespace, arguments, environment, log):
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1), os.dup2(file.fileno(), 2)
    if namespace:
        with Path("/run/netns", namespace).open() as file:
            assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0
    importlib.import_module(PRELOADED)  # the fork server finds it only from the repository's root
    os.environ.clear()
    os.environ.update(environment)
    importlib.reload(sys.modules["huggingface_hub.constants"])  # it reads HF_* as it is imported
    if "DOUBLES" in environment:
        runpy.run_path(Path(__file__).with_name("doubles") / "sitecustomize.py")
    sys.argv[1:] = arguments
    sys.modules["cluster.cli.main"].main()
