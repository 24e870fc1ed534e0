"""Calls the functions of `child.py` in a child process, under a time limit."""

import asyncio
import contextlib
import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, TypeVar

from cluster.budget.sandbox import interpreter

T = TypeVar("T")

START = "import sys; sys.path[:] = sys.argv[1:]; from cluster.machine.choice.child import main; main()"
KILL_SECONDS = 5  # a process that is stuck in a driver may outlast even a kill
LAST_WORDS = 200  # characters


class CallFailed(Exception):
    """Its message is a clause that says what the device did."""


class CallHung(CallFailed):
    pass


class TrialProcess:
    """The process starts at the first call, and afresh after a failure, which may have spoiled a driver."""

    def __init__(self) -> None:
        self._process: asyncio.subprocess.Process | None = None
        self._output: IO[bytes] | None = None

    async def call(self, seconds: float, function: Callable[..., T], *arguments: object) -> T:
        try:
            async with asyncio.timeout(seconds):
                result: T = await self._exchange(function, arguments)
                return result
        except TimeoutError:
            await self.close()
            raise CallHung(f"it gave no answer in {seconds:.0f} s") from None
        except (CallFailed, OSError) as error:
            await self.close()
            raise CallFailed(str(error)) from None

    async def close(self) -> None:
        process = self._process
        self._process = None
        if process:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.communicate(b""), KILL_SECONDS)
        if self._output:
            self._output.close()

    async def _exchange(self, function: Callable[..., T], arguments: tuple[object, ...]) -> T:
        process = self._process or await self._start()
        assert process.stdin and process.stdout
        process.stdin.write(pickle.dumps((function, arguments)).hex().encode() + b"\n")
        line = await process.stdout.readline()
        if not line.endswith(b"\n"):
            raise CallFailed(self._crash(await process.wait()))
        result: T
        result, error = pickle.loads(bytes.fromhex(line.decode()))
        if error:
            raise CallFailed(error)
        return result

    async def _start(self) -> asyncio.subprocess.Process:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
        path = [*sys.path, str(Path(__file__).parents[3])]
        self._process = await asyncio.create_subprocess_exec(
            *(interpreter(), "-S", "-c", START, *path),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=self._output,
            env=os.environ | {"GGML_NO_BACKTRACE": "1"},  # its assertion is then the last line
            process_group=0,  # Ctrl-C is the node's to handle
        )
        return self._process

    def _crash(self, code: int) -> str:
        assert self._output
        self._output.seek(0)
        lines = self._output.read().decode(errors="replace").strip().splitlines()
        cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        last_words = f": {lines[-1].strip()[-LAST_WORDS:]}" if lines else ""
        return f"it crashed ({cause}){last_words}"
