"""A head and its stages in this process, on shards that the test supplies."""

import asyncio
import contextlib
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from cluster.machine.device_thread import DeviceThread
from cluster.machine.worker import Worker
from cluster.ring.head.head import Head
from cluster.ring.kv_cache import KvCache
from cluster.ring.stage import Stage
from engines.buffers import HiddenStates
from engines.capabilities import Capabilities
from engines.kv_pools import KvPools
from topology.state import Device


def to_hidden(rows):
    array = np.asarray(rows, np.float32)
    return HiddenStates("f32", array.shape[1], array.tobytes())


def from_hidden(hidden):
    return np.frombuffer(hidden.data, np.float32).reshape(-1, hidden.width).astype(int)


@contextlib.contextmanager
def fake_worker(name="cpu"):
    backend = SimpleNamespace(
        is_out_of_memory=lambda error: isinstance(error, MemoryError),
        release_memory=lambda: None,
        layout=None,
    )
    with contextlib.closing(DeviceThread(name)) as thread:
        yield Worker(Device(name, 0), backend, thread)


@dataclass
class RunningRing:
    head: Head
    stages: list
    frames: list  # each that was passed on, with the index of its sender


@contextlib.asynccontextmanager
async def running_ring(plan, shards, kv=None, capabilities=None, **options):
    """Each stage has a thread of its own."""

    def link(index):
        def send(frame):
            frames.append((index, frame))
            stages[(index + 1) % len(stages)].receive(frame)

        return send

    frames = []
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(fake_worker()) for _ in shards]
        head = Head(plan, workers[0], link(0), None, **options)
        stages = [head.loop, *(Stage(plan, i, workers[i], link(i)) for i in range(1, len(shards)))]
        for stage, shard, cache in zip(stages, shards, kv or new_kv(plan), strict=True):
            stack.callback(stage.stop)
            stage.start(shard, cache, capabilities or Capabilities())
        await asyncio.wait_for(head.wait_until_ready(), 60)
        yield RunningRing(head, stages, frames)


def new_kv(plan):
    return [KvCache(stage.layers, KvPools(plan.pages)) for stage in plan.stages]
