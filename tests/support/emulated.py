"""The C core, built for Arm and run under qemu, behind the interface of the `_kernels` module."""

import shutil
import struct
import subprocess
from pathlib import Path

import torch

CORE = Path(__file__).parents[2] / "engines/backends/core/csrc"
COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
FUNCTIONS = [
    "instruction_set",
    "open",
    "linear",
    "rms_norm",
    "gate",
    "rotation",
    "rope",
    "attend",
    "quantize",
    "soft_cap",
    "experts",
    "route",
    "mix",
    "low_rank",
]


def available():
    return bool(shutil.which(COMPILER) and shutil.which(EMULATOR))


def build(folder):
    sources = [path for path in CORE.glob("*.c") if path.name != "module.c"]
    flags = ["-O3", "-std=gnu11", "-ffp-contract=off", "-Wall", "-Werror", "-static", "-pthread", f"-I{CORE}"]
    driver = Path(__file__).with_name("driver.c")
    subprocess.run([COMPILER, *flags, driver, *sources, "-lm", "-o", folder / "driver"], check=True)
    return folder / "driver"


class Emulated:
    """Each call sends its arguments to driver.c, and takes back the bytes of every tensor."""

    def __init__(self, driver, cpu="max"):
        self._process = subprocess.Popen([EMULATOR, "-cpu", cpu, driver], stdin=-1, stdout=-1)

    def close(self):
        self._process.communicate()

    def instruction_set(self, rank):
        name = torch.zeros(16, dtype=torch.uint8)
        self._call("instruction_set", rank, name)
        return bytes(name.tolist()).rstrip(b"\0").decode() or None

    def open(self, name, threads):
        return self._call("open", torch.tensor([*name.encode(), 0], dtype=torch.uint8), threads)

    def __getattr__(self, name):
        return lambda *arguments: self._call(name, *arguments)

    def _call(self, name, *arguments):
        send, receive = self._process.stdin, self._process.stdout
        send.write(struct.pack("<qq", FUNCTIONS.index(name), len(arguments)))
        buffers = []
        for argument in arguments:
            if isinstance(argument, torch.Tensor):
                buffers.append(argument.view(-1).view(torch.uint8).numpy())
                send.write(struct.pack("<qd", argument.nbytes, 0) + buffers[-1].tobytes())
            else:
                send.write(struct.pack("<qd", 0, argument or 0))
        send.flush()
        for buffer in buffers:
            assert receive.readinto(buffer) == len(buffer), "the emulated core crashed"
        return struct.unpack("<q", receive.read(8))[0]
