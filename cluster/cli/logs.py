"""`ringlet logs`"""

import contextlib
import time
from pathlib import Path
from typing import Annotated

import typer

from cluster.cli.log_file import log_path, older_path
from cluster.cli.options import HomeFlag
from cluster.cli.terminal import plain
from cluster.config.home import Home
from cluster.protocol.errors import SetupError

POLL_SECONDS = 0.25


def logs(
    lines: Annotated[
        int, typer.Option("--lines", "-n", min=0, metavar="N", help="How many of the last lines.")
    ] = 200,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Print new lines too, until Ctrl-C.")
    ] = False,
    home: HomeFlag = None,
) -> None:
    """Print the end of the log of this home's node."""
    path = log_path(Home.at(home))
    if not path.exists():
        raise SetupError(f"there is no log at {path}; if the node has a --home, give the same one here")
    current = _whole_lines(path, 0)
    if lines:
        history = _whole_lines(older_path(path), 0) + current
        _print(b"".join(history.splitlines(keepends=True)[-lines:]))
    if follow:
        with contextlib.suppress(KeyboardInterrupt):
            _follow(path, len(current))


def _follow(path: Path, position: int) -> None:
    while True:
        time.sleep(POLL_SECONDS)
        if path.stat().st_size < position:  # it has been rotated
            _print(_whole_lines(older_path(path), position))
            position = 0
        news = _whole_lines(path, position)
        position += len(news)
        _print(news)


def _whole_lines(path: Path, position: int) -> bytes:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(position)
        data = file.read()
        return data[: data.rfind(b"\n") + 1]
    return b""


def _print(data: bytes) -> None:
    text = data.decode(errors="replace").replace("\r\n", "\n")
    print(plain(text, keep="\n\t"), end="", flush=True)
