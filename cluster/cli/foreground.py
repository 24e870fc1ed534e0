"""Runs a node as the whole of this process, until a signal ends it."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import sys

from cluster import __version__
from cluster.cli.environment import importing_libraries
from cluster.config.home import Home
from cluster.config.running import Registration
from cluster.config.settings import Settings

log = logging.getLogger(__name__)


def run_node(settings: Settings, as_service: bool) -> None:
    """Never returns. SIGTERM drains for a few seconds. Ctrl-C, or a second signal, stops at once."""
    with contextlib.closing(Registration(Home.at(settings.home))) as registration:
        _import_daemon()
        asyncio.run(_serve(settings, registration, as_service))


def _import_daemon() -> None:
    # These libraries read their settings when they are imported.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    gc.disable()  # imports make no garbage, and looking for it takes a fifth of their time
    with importing_libraries():
        import cluster.daemon  # noqa: F401
    gc.freeze()  # a collection that walks all of torch would stall a token
    gc.enable()


async def _serve(settings: Settings, registration: Registration, as_service: bool) -> None:
    from cluster import daemon
    from cluster.cli.banner import banner

    serving = asyncio.Event()
    stop = asyncio.Event()

    def on_started(started: daemon.Started) -> None:
        serving.set()
        text = banner(started, settings)
        registration.serves(started.url, text, started.tls.pem if started.tls else "")
        peers = ", ".join(started.peer_addresses)
        log.info(
            "Ringlet %s serves at %s as node %s, and peers at %s",
            __version__,
            started.url,
            started.name,
            peers,
        )
        if not as_service:  # the banner may hold a new key, and people pass logs around
            print(text, flush=True)

    def on_signal(number: int) -> None:
        if number == signal.SIGTERM and serving.is_set() and not stop.is_set():
            stop.set()
        else:
            node.cancel()

    loop = asyncio.get_running_loop()
    node = asyncio.create_task(daemon.serve(settings, on_started, stop))
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, lambda number, _: loop.call_soon_threadsafe(on_signal, number))
    with contextlib.suppress(asyncio.CancelledError):
        await node
    log.info("The node has stopped")
    registration.close()
    # A thread may be deep in a download or a frame, and nothing that it does needs finishing.
    sys.stdout.flush()
    os._exit(0)
