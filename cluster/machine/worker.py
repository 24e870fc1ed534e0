"""A device of this node, with its backend and the one thread that may use it."""

from dataclasses import dataclass

from cluster.machine.device_thread import DeviceThread
from engines.backends.interface import Backend
from topology.state import Device


@dataclass(eq=False)
class Worker:
    device: Device  # replaced when its speed is measured
    backend: Backend
    thread: DeviceThread
    hang: str = ""  # while the device hangs, a clause that says so
