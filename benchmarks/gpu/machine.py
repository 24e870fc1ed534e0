"""The hardware, the drivers and the versions, for the report."""

import contextlib
import importlib.metadata
import platform
import subprocess
from pathlib import Path

import torch

from benchmarks.common import processor
from cluster import __version__
from cluster.machine.limits import host_memory, usable_cores
from topology.sizes import show_bytes

PACKAGES = ("torch", "llama-cpp-python", "mlx")
TOOL_SECONDS = 4
VULKAN_FIELDS = ("deviceName", "driverName", "driverInfo")


def machine_facts() -> dict[str, str]:
    """None of them names the machine or its user."""
    nvidia = _output("nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader")
    vulkan = [line for line in _output("vulkaninfo", "--summary") if line.startswith(VULKAN_FIELDS)]
    commit = _output("git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty")
    facts = {
        "System": platform.platform(),
        "Processor": f"{_processor()}; {usable_cores()} cores in use",
        "Memory": show_bytes(host_memory().total),
        "NVIDIA driver": "; ".join(nvidia),
        "Vulkan drivers": "; ".join(line.partition("=")[2].strip() for line in vulkan),
        "torch's CUDA": torch.version.cuda,
        "torch's ROCm": torch.version.hip,
        "Ringlet": " ".join([__version__, *commit]),
        "Python": platform.python_version(),
    }
    for package in PACKAGES:
        try:
            facts[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            facts[package] = "not installed"
    return {name: fact for name, fact in facts.items() if fact}


def _processor() -> str:
    if platform.system() == "Linux":
        return processor()
    return "".join(_output("sysctl", "-n", "machdep.cpu.brand_string")) or platform.processor()


def _output(*command: str) -> list[str]:
    """Returns a tool's lines, or none if the machine lacks it or it fails."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(command, capture_output=True, timeout=TOOL_SECONDS, check=True)
        return [line.strip() for line in done.stdout.decode(errors="replace").splitlines()]
    return []
