"""Tells performance cores from efficiency cores, which would hold up every step that threads share evenly."""

import contextlib
import ctypes
import platform
import struct
import subprocess
import sys
from pathlib import Path

FAST_SHARE = (
    0.6  # of the fastest core's capacity. An Arm chip's middle cores have more, and its little ones less.
)
_RELATION_PROCESSOR_CORE = 0
_CORE_RECORD = struct.Struct("<IIBB")  # Windows' relationship, size, flags and efficiency class


def slow_cpus(root: Path) -> set[int]:
    """Returns the numbers of the logical CPUs that Linux says are efficiency cores."""
    with contextlib.suppress(OSError, ValueError):
        return _parse_list((root / "sys/devices/cpu_atom/cpus").read_text())
    capacities = {}
    for path in root.glob("sys/devices/system/cpu/cpu[0-9]*/cpu_capacity"):
        with contextlib.suppress(OSError, ValueError):
            capacities[int(path.parent.name.removeprefix("cpu"))] = int(path.read_text())
    least = FAST_SHARE * max(capacities.values(), default=0)
    return {cpu for cpu, capacity in capacities.items() if capacity < least}


def performance_cores() -> int | None:
    """Counts the physical performance cores on macOS and Windows. It is None elsewhere, or if they don't say."""
    if platform.system() == "Darwin":
        with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
            command = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
            return int(subprocess.run(command, capture_output=True, timeout=5, check=True).stdout)
    if platform.system() == "Windows":
        classes = _efficiency_classes(_windows_core_records())
        return classes.count(max(classes)) if classes else None
    return None


def _parse_list(text: str) -> set[int]:
    """Parses a list such as "0-3,8"."""
    cpus: set[int] = set()
    for item in text.strip().split(","):
        first, _, last = item.partition("-")
        cpus.update(range(int(first), int(last or first) + 1))
    return cpus


def _efficiency_classes(records: bytes) -> list[int]:
    """Returns each core's class. The highest is the fastest."""
    classes = []
    offset = 0
    while offset + _CORE_RECORD.size <= len(records):
        _, size, _, efficiency_class = _CORE_RECORD.unpack_from(records, offset)
        classes.append(efficiency_class)
        offset += max(size, _CORE_RECORD.size)
    return classes


def _windows_core_records() -> bytes:
    if sys.platform == "win32":
        ask = ctypes.WinDLL("kernel32").GetLogicalProcessorInformationEx
        size = ctypes.c_ulong(0)
        ask(_RELATION_PROCESSOR_CORE, None, ctypes.byref(size))
        records = ctypes.create_string_buffer(size.value)
        if ask(_RELATION_PROCESSOR_CORE, records, ctypes.byref(size)):
            return records.raw
    return b""
