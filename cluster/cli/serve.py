"""`ringlet serve`"""

import contextlib
import inspect
import logging
import os
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from cluster.cli.log_file import LogFileHandler, log_path, open_log, send_output_to
from cluster.cli.options import is_given, typer_option, typer_type
from cluster.cli.terminal import known_cause, plain, start_logging
from cluster.config.config_file import DETACH, Option, locating_errors, read_config
from cluster.config.flags import Flag, Takes
from cluster.config.home import Home
from cluster.config.settings import FLAGS, Settings
from cluster.protocol.errors import SetupError

log = logging.getLogger(__name__)

AS_SERVICE = Flag(
    "as_service", "For a service manager: never detach, and write only to the log.", takes=Takes.NOTHING
)


def serve(invocation: typer.Context, **_: object) -> None:
    """Run a node. --model, --peer, --memory and --device may be repeated.

    config.toml in the home takes the same options. A flag beats a variable, which beats the file.
    """
    from cluster.cli.foreground import run_node
    from cluster.config.options import settings_with_file

    given = {name: value for name, value in invocation.params.items() if is_given(invocation, name)}
    as_service = bool(given.pop(AS_SERVICE.name, False))
    detach = given.pop(DETACH.name, None)
    home = Home.at(given.get("home"))
    with _logging_to(home, as_service):
        from_file = read_config(home.data)
        settings = settings_with_file(given, from_file)
        if _detaches(detach, from_file.get(DETACH.name)) and not as_service:
            _detach(home)
            return
        with locating_errors({name: option for name, option in from_file.items() if name not in given}):
            run_node(settings, as_service)


def _declare_flags() -> None:
    """Gives `serve` a parameter for each flag of `Settings`, since typer reads flags from a signature."""
    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [inspect.Parameter("invocation", keyword, annotation=typer.Context)]
    for setting, flag in FLAGS.items():
        default = getattr(Settings, setting)
        if flag.takes is Takes.NOTHING:
            default = False
        elif flag.parse or not default:  # only a plain default can be shown, and given back, as it is
            default = None
        annotation = Annotated[typer_type(flag), typer_option(flag)]  # type: ignore[valid-type]
        parameters.append(inspect.Parameter(flag.name, keyword, default=default, annotation=annotation))
    for flag in (DETACH, AS_SERVICE):
        switch = Annotated[bool, typer_option(flag)]
        parameters.append(inspect.Parameter(flag.name, keyword, default=False, annotation=switch))
    vars(serve)["__signature__"] = inspect.Signature(parameters)
    serve.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}


_declare_flags()


def _detaches(given: bool | None, from_file: Option | None) -> bool:
    if given is None and from_file:
        return bool(from_file.value)
    return bool(given)


def _detach(home: Home) -> None:
    """Runs this same command line as a daemon, and returns once that serves."""
    from rich.console import Console

    from cluster.cli.detached import start_daemon
    from cluster.config.running import running_nodes

    others = running_nodes(home)
    if others:
        raise SetupError(
            f"a node runs in {home.data} already, as process {others[0].pid}; `ringlet stop` ends it"
        )
    flags = sys.argv[sys.argv.index("serve") + 1 :]
    with Console(stderr=True).status("Starting"):
        node = start_daemon(home, flags, os.environ)
    print(node.banner)
    print(
        f"It runs as process {node.pid}, until `ringlet stop`. `ringlet logs` shows {plain(log_path(home))}."
    )


@contextlib.contextmanager
def _logging_to(home: Home, as_service: bool) -> Iterator[None]:
    """Logs to the home's file, and to the terminal if there is one."""
    try:
        file = open_log(home)
    except OSError as error:
        raise home.unusable(error) from None
    if not as_service:
        start_logging(logging.StreamHandler(), LogFileHandler(file))
        yield
        return
    send_output_to(file)
    start_logging(LogFileHandler(file))
    try:
        yield
    except Exception as error:
        cause = known_cause(error)
        log.error("The node can't run: %s", cause or repr(error), exc_info=cause is None)
        raise typer.Exit(1) from None
