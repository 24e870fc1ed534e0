"""The C core, built for Arm and run under qemu, behind the interface of the `_kernels` module."""

import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np

CORE = Path(__file__).parents[2] / "engines/backends/core/csrc"
DRIVER = Path(__file__).with_name("driver.c")
INPUTS = [Path(__file__), DRIVER, *sorted(CORE.iterdir())]
COMPILER = "aarch64-linux-gnu-gcc"
EMULATOR = "qemu-aarch64"
# In the order of driver.c's cases.
FUNCTIONS = [
    "instruction_set",
    "open",
    "embed",
    "linear",
    "rms_norm",
    "gate",
    "soft_cap",
    "rotation",
    "rope",
    "experts",
    "route",
    "mix",
    "attend",
    "low_rank",
    "quantize",
    "stacked_linear",
    "set_table",
    "delta_net",
    "sigmoid_gate",
]


def available():
    return bool(shutil.which(COMPILER) and shutil.which(EMULATOR))


def build(folder):
    sources = [path for path in CORE.glob("*.c") if path.name != "module.c"]
    flags = ["-O3", "-std=gnu11", "-ffp-contract=off", "-Wall", "-Werror", "-static", "-pthread", f"-I{CORE}"]
    subprocess.run([COMPILER, *flags, DRIVER, *sources, "-lm", "-o", folder / "driver"], check=True)


class Emulated:
    """Each call sends its arguments to driver.c, and takes back the bytes of every array."""

    def __init__(self, driver, cpu="max"):
        self._process = subprocess.Popen([EMULATOR, "-cpu", cpu, driver], stdin=-1, stdout=-1)

    def close(self):
        self._process.communicate()

    def instruction_set(self, rank):
        name = bytearray(16)
        self._call("instruction_set", rank, name)
        return name.rstrip(b"\0").decode() or None

    def open(self, name, threads):
        return self._call("open", name.encode() + b"\0", threads)

    def __getattr__(self, name):
        return lambda *arguments: self._call(name, *arguments)

    def _call(self, name, *arguments):
        send = self._process.stdin
        receive = self._process.stdout
        send.write(struct.pack("<qq", FUNCTIONS.index(name), len(arguments)))
        arrays = []
        for argument in arguments:
            if argument is None or isinstance(argument, int | float):
                send.write(struct.pack("<qd", 0, argument or 0))
            else:
                array = np.frombuffer(argument, np.uint8)
                send.write(struct.pack("<qd", len(array), 0) + array.tobytes())
                arrays.append(array)
        send.flush()
        for array in arrays:
            target = array if array.flags.writeable else bytearray(len(array))
            assert receive.readinto(target) == len(array), "the emulated core crashed"
        return struct.unpack("<q", receive.read(8))[0]
