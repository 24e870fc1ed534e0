"""Changes to a real daemon, applied as it starts. `DOUBLES` names those wanted."""

import gc
import os
import sys
from dataclasses import replace
from pathlib import Path

WANTED = os.environ.get("DOUBLES", "").split()
gc.disable()  # as the daemon does for its imports. It turns it on again.


def put(module, name, value):
    """In a forked daemon, other modules have imported the name already."""
    old = getattr(module, name)
    for other in list(sys.modules.values()):
        if (
            getattr(other, "__name__", "").startswith(("cluster.", "topology."))
            and vars(other).get(name) is old
        ):
            setattr(other, name, value)


if "protocol" in WANTED:  # another version of Ringlet
    from topology import state

    oldest, own = map(int, os.environ["PROTOCOLS"].split())
    build = state.NodeState.__init__

    def with_protocol(self, *values, **fields):
        build(self, *values, **{"protocol": own, "oldest_protocol": oldest, **fields})

    state.NodeState.__init__ = with_protocol

if "memory" in WANTED:  # another program has taken the memory of any layers beyond those in the file ROOM
    import torch

    from engines.native.decoder import Decoder
    from engines.native.engine import NativeEngine

    def limited(method, layers_of):
        def call(self, first, *rest):
            if len(layers_of(self, first)) > int(Path(os.environ["ROOM"]).read_text() or 99):
                raise torch.OutOfMemoryError("CUDA out of memory")
            return method(self, first, *rest)

        return call

    Decoder.forward = limited(Decoder.forward, lambda decoder, _: decoder.layers)
    NativeEngine.shard = limited(NativeEngine.shard, lambda _, layers: layers)

if "gpus" in WANTED:  # two devices, both of which are really the CPU
    from cluster.machine import hardware

    async def two_devices(settings, threads, real=hardware.open_workers):
        workers = [worker for _ in range(2) for worker in await real(settings, 1)]
        for worker, name in zip(workers, ("cuda:0", "cuda:1"), strict=True):
            worker.device = replace(worker.device, name=name, pool=name)
        return workers

    put(hardware, "open_workers", two_devices)

if "impatience" in WANTED:
    from cluster.control import coordinator
    from cluster.entry import dispatcher

    dispatcher.PATIENCE_SECONDS, coordinator.DRAIN_SECONDS = 4, 0.5

if "speed" in WANTED:  # its device measures SPEED bytes a second, and a gain need last only 3 s
    from engines.backends.core.backend import CoreBackend
    from engines.backends.interface import Measurement
    from engines.backends.torch.backend import TorchBackend
    from topology import reconcile

    rate = float(os.environ["SPEED"])
    CoreBackend.measure = TorchBackend.measure = lambda self: Measurement(rate, rate, rate, rate)
    put(reconcile, "HOLD_SECONDS", 3)

if "leisure" in WANTED:  # a tiny model's endless answer leaves the cores to other tests
    import time

    from engines.native.decoder import Decoder

    def slow_forward(self, inputs, batch, forward=Decoder.forward):
        if isinstance(inputs, list):
            time.sleep(0.002 * min(len(inputs), 16))
        return forward(self, inputs, batch)

    Decoder.forward = slow_forward

if "limits" in WANTED:  # macOS's soft limit on files, and 2 GiB of memory
    import resource

    resource.setrlimit(resource.RLIMIT_NOFILE, (256, int(os.environ["HARD_FILES"])))
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
