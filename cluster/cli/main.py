"""The `ringlet` command. A command imports what is slow to load only when it runs."""

import io
import sys
from typing import Annotated

import typer

from cluster import __version__
from cluster.cli.adapters import adapters
from cluster.cli.bench import bench
from cluster.cli.chat import chat
from cluster.cli.demo import demo
from cluster.cli.doctor import doctor
from cluster.cli.drain import drain, resume
from cluster.cli.environment import drop_stray_variables
from cluster.cli.examples import epilog
from cluster.cli.key import key
from cluster.cli.load import load
from cluster.cli.logs import logs
from cluster.cli.models import models
from cluster.cli.ps import ps
from cluster.cli.pull import pull
from cluster.cli.rm import rm
from cluster.cli.run import run
from cluster.cli.search import search
from cluster.cli.serve import serve
from cluster.cli.service import service
from cluster.cli.status import status
from cluster.cli.stop import stop
from cluster.cli.terminal import explain_failure
from cluster.cli.token import token
from cluster.cli.unload import unload

app = typer.Typer(
    add_completion=False,
    context_settings={"help_option_names": ["--help", "-h"]},
    epilog=epilog("ringlet"),
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode="rich",
)
for command in (
    run,
    serve,
    chat,
    status,
    key,
    search,
    pull,
    load,
    unload,
    models,
    ps,
    rm,
    stop,
    logs,
    drain,
    resume,
    doctor,
    bench,
    demo,
):
    app.command(epilog=epilog(command.__name__))(command)
app.command("list", help="The same as `models`.")(models)
app.add_typer(adapters)
app.add_typer(service)
app.add_typer(token)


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
    drop_stray_variables()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # On Windows a pipe has a code page, which lacks most of Unicode.
        sys.stdout.reconfigure(errors="replace")
    try:
        app(prog_name="ringlet")
    except Exception as error:
        if not explain_failure(error):
            raise
        sys.exit(1)
