"""When a head's image encoder is loaded, and when it is let go."""

import asyncio
import contextlib

import pytest

from cluster.protocol.errors import Interrupted, Unavailable
from cluster.ring import encoders
from cluster.tasks import stop_all
from engines.errors import ModelError
from tests.support.states import model


class Loader:
    """Each load takes its outcome from a queue."""

    def __init__(self):
        self.outcomes = asyncio.Queue()
        self.released = asyncio.Event()

    @contextlib.asynccontextmanager
    async def holding(self, *_):
        fault = await self.outcomes.get()
        if fault:
            raise fault
        try:
            yield
        finally:
            self.released.set()


async def test_it_is_tried_again_after_a_fault_and_kept_only_while_it_is_used(monkeypatch):
    monkeypatch.setattr(encoders, "IDLE_SECONDS", 0)
    monkeypatch.setattr(encoders, "LOOK_SECONDS", 0)
    loader = Loader()
    encoder = encoders.HeadEncoder(loader, model(), None)
    running = asyncio.create_task(encoder.run(None))

    async def job():
        async with encoder.in_use():
            for _ in range(10):
                await asyncio.sleep(0)
            assert not loader.released.is_set()

    loader.outcomes.put_nowait(ModelError("the hub is away"))
    with pytest.raises(Unavailable, match="can't be loaded: the hub is away"):
        await job()
    for _ in range(2):
        loader.outcomes.put_nowait(None)
        await asyncio.gather(job(), job())
        await loader.released.wait()
        loader.released.clear()

    waiting = asyncio.create_task(job())
    await asyncio.sleep(0)
    await stop_all([running])
    with pytest.raises(Interrupted):
        await waiting
