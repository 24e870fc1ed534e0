"""A command on a pseudo-terminal."""

import os
import pty
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

# Nothing here answers a request for the cursor's position.
TERMINAL = {"TERM": "xterm", "COLUMNS": "100", "LINES": "40", "PROMPT_TOOLKIT_NO_CPR": "1"}
PROMPT = "\x1b[?2004h"  # a line editor asks for bracketed paste as it starts to read


class Terminal:
    def __init__(self, *arguments, **variables):
        self._side, other = pty.openpty()
        self.process = subprocess.Popen(
            [Path(sys.executable).with_name("ringlet"), *map(str, arguments)],
            stdin=other,
            stdout=other,
            stderr=other,
            env=os.environ | TERMINAL | variables,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
        )
        os.close(other)
        self._unread = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._side)

    def type(self, text):
        os.write(self._side, text.encode())

    def interrupt(self):
        self.process.send_signal(signal.SIGINT)

    def until(self, text, seconds=120):
        """What it prints, up to and with `text`."""
        deadline = time.monotonic() + seconds
        while text.encode() not in self._unread:
            assert select.select([self._side], [], [], max(0, deadline - time.monotonic()))[0], self._unread
            assert time.monotonic() < deadline, self._unread[-2000:]
            self._unread += os.read(self._side, 65536)
        before, found, self._unread = self._unread.partition(text.encode())
        return (before + found).decode()
