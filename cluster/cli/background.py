"""Runs a node on a thread of another program, and leaves that program's signals and logging alone."""

import asyncio
import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import TYPE_CHECKING, Any

from cluster.config.settings import Settings
from cluster.protocol.errors import SetupError
from cluster.tasks import first_of

if TYPE_CHECKING:
    from cluster.daemon import Started

# gRPC's asyncio layer has one poller a process, for which two event loops would race.
_alone = threading.Lock()


@contextlib.contextmanager
def in_background(settings: Settings) -> Iterator["Started"]:
    """Runs a node for the length of the block.

    An error that ends it early is raised here: on the way in if it never served, or else on the way out.
    """
    from cluster.daemon import serve
    from engines.backends.devices import restoring_thread_count

    started: Future[Started] = Future()
    stop: Future[None] = Future()
    ended: Future[None] = Future()
    stop.set_running_or_notify_cancel()  # so that a node that fails can't cancel it

    async def stopped() -> None:
        await asyncio.wrap_future(stop)

    def run() -> None:
        try:
            asyncio.run(first_of(serve(settings, started.set_result), stopped()))
            ended.set_result(None)
        except BaseException as error:
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            ended.set_exception(error)

    if not _alone.acquire(blocking=False):
        raise SetupError("this process already runs a node; start another with `ringlet serve`")
    with contextlib.ExitStack() as stack:
        stack.callback(_alone.release)
        stack.enter_context(restoring_thread_count())
        thread = threading.Thread(target=run, name="ringlet", daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(stop.set_result, None)

        either: list[Future[Any]] = [started, ended]
        while not wait(either, 0.1, FIRST_COMPLETED).done:  # Windows delivers Ctrl-C only between waits
            pass
        if not started.done():
            ended.result()
        yield started.result()
    ended.result()
