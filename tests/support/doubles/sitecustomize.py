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

if "long_grace" in WANTED:  # after SIGTERM, its answers end however busy the machine is
    from cluster.daemon import leaving

    leaving.GRACE_SECONDS = 300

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
        workers = [worker for _ in range(2) for worker in (await real(settings, 1)).workers]
        for worker, name in zip(workers, ("cuda:0", "cuda:1"), strict=True):
            worker.device = replace(worker.device, name=name, pool=name)
        return hardware.OpenDevices(workers, [])

    put(hardware, "open_workers", two_devices)

if "impatience" in WANTED:
    from cluster.control import coordinator
    from cluster.entry import dispatcher

    dispatcher.PATIENCE_SECONDS, coordinator.DRAIN_SECONDS = 4, 0.5

if "speed" in WANTED:  # its device measures SPEED bytes a second, and a gain need last only 3 s
    from engines.backends.core.backend import CoreBackend
    from engines.backends.interface import Measurement
    from engines.backends.torch.backend import TorchBackend
    from topology import holds

    rate = float(os.environ["SPEED"])
    CoreBackend.measure = TorchBackend.measure = lambda self: Measurement(rate, rate, rate, rate)
    put(holds, "JOIN_HOLD_SECONDS", 3)
    put(holds, "MEASUREMENT_HOLD_SECONDS", 3)

if "no-q5" in WANTED:  # the C core has no kernel for Q5_0, and leaves such layers to torch
    import torch

    from engines.backends.core.backend import CoreBackend
    from engines.backends.torch.backend import TorchBackend
    from engines.backends.torch.ops import TorchOps

    on_torch = TorchBackend(TorchOps(torch.device("cpu")))
    CoreBackend.supports = lambda self, form: form != "Q5_0"
    CoreBackend.fallback = lambda self: on_torch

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

if "killer" in WANTED:  # a prompt with four tildes kills the head
    import signal

    from engines.native.decoder import Decoder

    def deadly_forward(self, inputs, batch, forward=Decoder.forward):
        if isinstance(inputs, list) and b"~~~~" in bytes(token % 256 for token in inputs):
            os.kill(os.getpid(), signal.SIGKILL)
        return forward(self, inputs, batch)

    Decoder.forward = deadly_forward

if "hang" in WANTED:  # its device hangs for as long as the file HANG exists
    import time

    from cluster.machine import watchdog
    from engines.native.decoder import Decoder

    def hanging_forward(self, inputs, batch, forward=Decoder.forward):
        while Path(os.environ["HANG"]).exists():
            time.sleep(0.05)
        return forward(self, inputs, batch)

    Decoder.forward = hanging_forward
    watchdog.TICK_SECONDS, watchdog.FRAME_SECONDS, watchdog.MARGIN, watchdog.DISK_WEIGHT = 0.2, 2, 0, 1

if "faults" in WANTED:  # the planner raises, and a chore has no files left, while the file FAULTS exists
    import errno

    from topology import failover, leftovers, reconcile

    def failing(module, name, error):
        real = getattr(module, name)

        def call(*arguments):
            if Path(os.environ["FAULTS"]).exists():
                raise error
            return real(*arguments)

        put(module, name, call)

    failing(reconcile, "decide", ZeroDivisionError("a bug"))
    failing(failover, "look_ahead", ZeroDivisionError("a bug"))
    failing(leftovers, "leftovers", OSError(errno.EMFILE, "Too many open files"))

if "threads" in WANTED:  # the file THREADS gets each use of torch's backend, with the name of its thread
    import functools
    import inspect
    import threading

    from engines.backends.torch.backend import TorchBackend
    from engines.backends.torch.device_ops import DeviceOps

    @functools.cache
    def note(thread, name):
        with Path(os.environ["THREADS"]).open("a") as file:
            print(thread, name, file=file)

    def noting(name, function):
        def call(*arguments, **options):
            note(threading.current_thread().name, name)
            result = function(*arguments, **options)
            return noting(f"{name}()", result) if inspect.isfunction(result) else result

        return call

    for kind in (DeviceOps, TorchBackend):
        for name, method in inspect.getmembers(kind, inspect.isfunction):
            if name not in ("devices", "supports", "is_out_of_memory"):  # these touch no device
                setattr(kind, name, noting(name, method))
