"""Runs a real daemon as a child process: for the demo, the tests and the benchmarks."""

import contextlib
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self, TypeVar

from cluster.cli.client import Client, Json
from cluster.protocol.errors import SetupError

T = TypeVar("T")

LOOPBACK = ("--host", "127.0.0.1", "--port", "0", "--peer-port", "0")


class Daemon:
    """A daemon in a child process, which gets none of our own RINGLET_* variables.

    `prefix` is a command to run it under, such as `taskset`.
    """

    def __init__(
        self,
        home: Path,
        *flags: str,
        prefix: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        home.mkdir(parents=True, exist_ok=True)
        self.home = home
        self._log = home / f"serve-{time.time_ns()}.log"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("RINGLET_")}
        self._log.touch()
        arguments = ["serve", "--home", str(home), *flags]
        self.process = self._spawn(prefix, arguments, {**inherited, **(environment or {})}, self._log)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._log.unlink(missing_ok=True)

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    @property
    def url(self) -> str:
        return self._from_banner(r"API +(\S+)/v1\n")

    @property
    def peer_address(self) -> str:
        return self._from_banner(r"Peers +([^\s,]+)[^\n]*\n")

    def status(self) -> Json:
        return Client(self.url).status()

    def wait(self, look: Callable[[], T | None], what: str, seconds: float = 120) -> T:
        """Polls until `look` gives something true. It polls ever less often, to leave the daemon its cores."""
        began = time.monotonic()
        deadline = began + seconds
        while not (found := look()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                problem = "gave up" if self.process.poll() is None else "the daemon stopped"
                raise SetupError(f"{problem} while waiting for {what}. Its log ends:\n{self.log[-2000:]}")
            time.sleep(min(0.05 + (time.monotonic() - began) / 20, 0.25))
        return found

    def wait_ready(self, stages: int, seconds: float = 300) -> Json:
        """Returns the first deployment, once it is ready on that many stages."""

        def look() -> Json | None:
            first = self.status()["deployments"][:1]
            return next((d for d in first if d["state"] == "ready" and len(d["stages"]) == stages), None)

        return self.wait(look, f"a deployment on {stages} stages", seconds)

    def stop(self) -> None:
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        self.process.kill()
        self.process.wait()

    def _spawn(
        self, prefix: Sequence[str], arguments: Sequence[str], environment: Mapping[str, str], log: Path
    ) -> subprocess.Popen[bytes]:
        command = [*prefix, sys.executable, "-P", "-m", "cluster", *arguments]
        with log.open("ab") as file:
            return subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=environment
            )

    def _from_banner(self, pattern: str) -> str:
        return self.wait(lambda: re.search(pattern, self.log), "the daemon to start")[1]
