"""The `ringlet` command. A command imports what is slow to load only when it runs."""

import sys
from typing import Annotated

import typer

from cluster import __version__
from cluster.cli.adapters import adapters
from cluster.cli.bench import bench
from cluster.cli.demo import demo
from cluster.cli.doctor import doctor
from cluster.cli.key import key
from cluster.cli.load import load
from cluster.cli.models import models
from cluster.cli.rm import rm
from cluster.cli.serve import serve
from cluster.cli.status import status
from cluster.cli.terminal import explain_failure
from cluster.cli.unload import unload

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (serve, status, key, load, unload, models, rm, doctor, bench, demo):
    app.command()(command)
app.add_typer(adapters)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"ringlet {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Pool several computers into one LLM server."""


def main() -> None:
    try:
        app(prog_name="ringlet")
    except Exception as error:
        if not explain_failure(error):
            raise
        sys.exit(1)
