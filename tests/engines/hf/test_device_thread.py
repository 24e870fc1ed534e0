"""Opening, converting and loading a model never enter a device's C core from another thread."""

import asyncio
import threading
from types import SimpleNamespace
from unittest.mock import AsyncMock

import torch

from cluster.machine.device_thread import DeviceThread
from cluster.ring.loaded_layers import LoadedShard
from engines.backends.core import _kernels
from engines.backends.core.backend import CoreBackend
from engines.backends.core.ops import CoreOps, instruction_sets
from engines.hf import families
from engines.kv_pools import KvPools
from engines.precision import Precision
from tests.support.shards import Model
from tests.support.states import model


class NotingThreads:
    """The C core's module, which notes the thread of each call."""

    def __init__(self):
        self.threads = []

    def __getattr__(self, name):
        def call(*arguments):
            self.threads.append(threading.current_thread().name)
            return getattr(_kernels, name)(*arguments)

        return call


async def test_an_unlisted_family_is_checked_on_the_thread_where_another_model_decodes(saved, tiny):
    assert not families.is_verified("xglm")
    library = NotingThreads()
    thread = DeviceThread("cpu")
    backend = await thread.run(lambda: CoreBackend(CoreOps(instruction_sets()[0], 2, library)))
    running = await thread.run(lambda: Model(tiny, Precision.Q8).ring(backend))
    calls_to_open = len(library.threads)
    expected = await thread.run(lambda: running.logits([1, 2, 3]))
    calls_of_an_answer = len(library.threads) - calls_to_open

    unlisted = await asyncio.to_thread(Model, saved("xglm"), Precision.Q8)
    weights = SimpleNamespace(engine=unlisted.engine, precision=Precision.Q8, read=unlisted.part)
    worker = SimpleNamespace(backend=backend, thread=thread)
    shard = LoadedShard(worker, model(), range(unlisted.engine.layers), KvPools(8))
    loading = asyncio.create_task(
        shard.load(SimpleNamespace(run=asyncio.to_thread, fetch=AsyncMock()), weights)
    )
    answers = 1
    while not loading.done():
        assert torch.equal(await thread.run(lambda: running.logits([1, 2, 3])), expected)
        answers += 1
    await loading
    thread.close()

    assert len(library.threads) > calls_to_open + answers * calls_of_an_answer  # the check did use the core
    assert set(library.threads) == {"compute-cpu"}
