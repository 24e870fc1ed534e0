"""`ringlet serve`"""

import contextlib
import inspect
import os
import signal
import sys
from typing import Annotated

import typer

from cluster.cli.environment import importing_libraries
from cluster.cli.options import typer_option, typer_type
from cluster.cli.terminal import start_logging
from cluster.config.flags import Takes
from cluster.config.settings import FLAGS, Settings


def serve(invocation: typer.Context, **_: object) -> None:
    """Run a node. --model, --peer, --memory and --device may be repeated."""
    from cluster.config.options import settings_from

    _run(settings_from(invocation.params))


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
    vars(serve)["__signature__"] = inspect.Signature(parameters)
    serve.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}


_declare_flags()


def _run(settings: Settings) -> None:
    # These libraries read their settings when they are imported.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    import asyncio
    import gc

    gc.disable()  # imports make no garbage, and looking for it takes a fifth of their time
    with importing_libraries():
        from cluster import daemon
        from cluster.cli.banner import banner

    gc.freeze()  # a collection that walks all of torch would stall a token
    gc.enable()
    start_logging()

    async def run() -> None:
        serving = daemon.serve(settings, lambda started: print(banner(started, settings), flush=True))
        loop = asyncio.get_running_loop()
        node = asyncio.create_task(serving)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(node.cancel))
        with contextlib.suppress(asyncio.CancelledError):
            await node
        # A thread may be deep in a download or a frame, and nothing that it does needs finishing.
        sys.stdout.flush()
        os._exit(0)

    asyncio.run(run())
