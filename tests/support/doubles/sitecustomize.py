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
    NativeEngine.load = limited(NativeEngine.load, lambda _, layers: layers)

if "gpus" in WANTED:  # two devices, both of which are really the CPU
    from cluster.machine import hardware
    from engines.backends import devices

    def two_devices(settings, threads, real=hardware.open_workers):
        (cpu,) = real(settings, threads)
        names = ("cuda:0", "cuda:1")
        return [
            hardware.Worker(replace(cpu.device, name=n, pool=n), devices.open_ops("cpu", 1)) for n in names
        ]

    put(hardware, "open_workers", two_devices)

if "impatience" in WANTED:
    from cluster.control import coordinator
    from cluster.entry import dispatcher as attempts

    attempts.PATIENCE_SECONDS, coordinator.DRAIN_SECONDS = 4, 0.5

if "speed" in WANTED:  # its device measures SPEED bytes a second, and a gain need last only 3 s
    from cluster.machine import probe
    from cluster.machine import speed as gauge
    from topology import reconcile, state

    rate = float(os.environ["SPEED"])
    reading = probe.Reading(state.Speed(rate, rate, rate, rate), disturbed=False)
    gauge.SpeedMonitor.__init__.__defaults__ = (lambda ops: reading,)
    put(reconcile, "HOLD_SECONDS", 3)

if "leisure" in WANTED:  # a tiny model's endless answer leaves the cores to other tests
    import time

    from engines.native.decoder import Decoder

    def slow_embed(self, tokens, embed=Decoder.embed):
        time.sleep(0.002 * min(len(tokens), 16))
        return embed(self, tokens)

    Decoder.embed = slow_embed
