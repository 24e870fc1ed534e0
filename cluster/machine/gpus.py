"""The GPUs and drivers that the system itself shows. Nothing here starts a driver, so none can hang it."""

import contextlib
import os
import platform
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from cluster.machine.limits import ROOT

NVIDIA = "NVIDIA"
AMD = "AMD"
INTEL = "Intel"
APPLE = "Apple"
OTHER = "Vulkan"  # of another maker, as on an Arm board

_PCI_VENDORS = {"10de": NVIDIA, "1002": AMD, "8086": INTEL}
_PCI_DISPLAY_CLASS = "0x03"
_OTHER_DRIVERS = ("asahi", "msm", "msm_dpu", "panfrost", "panthor", "v3d")  # Mesa has Vulkan for these
_WINDOWS_ADAPTERS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"

# What each API's driver leaves on the disk. WSL has `dxg` for them all, and Jetson boards have `nvgpu`.
_LINUX_DEVICES = {
    "cuda": ("dev/nvidiactl", "proc/driver/nvidia/version", "dev/nvgpu", "dev/nvhost-gpu", "dev/dxg"),
    "hip": ("dev/kfd", "dev/dxg"),
    "vulkan": ("dev/dri/renderD*", "dev/nvidiactl", "dev/dxg"),
}
_WINDOWS_DRIVERS = {"cuda": ("nvcuda.dll",), "hip": ("amdhip64*.dll",), "vulkan": ("vulkan-1.dll",)}
_LINUX_VERSIONS = ("sys/module/nvidia/version", "sys/module/amdgpu/version", "opt/rocm/.info/version")
_LINUX_DRIVERS = (
    "usr/share/vulkan/icd.d/*.json",
    "etc/vulkan/icd.d/*.json",
    "usr/lib*/libvulkan_*.so",
    "usr/lib/*/libvulkan_*.so",
    "usr/lib/wsl/lib/libcuda.so",
)


@dataclass(frozen=True)
class SystemGpu:
    maker: str
    apis: frozenset[str]  # those of its maker's own that have a driver here

    @property
    def phrase(self) -> str:
        return "a Vulkan GPU" if self.maker == OTHER else f"an {self.maker} GPU"


def system_gpus(root: Path = ROOT) -> list[SystemGpu]:
    """Lists one GPU for each maker that has any here, whether or not a backend can use it."""
    apis = driver_apis(root)
    own_apis = {NVIDIA: {"cuda"}, AMD: {"hip"}, APPLE: {"metal"}, INTEL: set(), OTHER: set()}
    makers = set(_makers(root))
    return [SystemGpu(maker, frozenset(own & apis)) for maker, own in own_apis.items() if maker in makers]


def driver_apis(root: Path = ROOT) -> set[str]:
    """Returns the APIs through which there may be a GPU to reach."""
    if platform.system() == "Darwin":
        return {"metal", "vulkan"}
    if platform.system() == "Windows":
        return {api for api, patterns in _WINDOWS_DRIVERS.items() if _matches(_system32(root), patterns)}
    apis = {api for api, patterns in _LINUX_DEVICES.items() if _matches(root, patterns)}
    return apis | {"cuda"} if shutil.which("nvidia-smi") else apis


def driver_facts(root: Path = ROOT) -> list[str]:
    """Returns texts of which one changes when a GPU's driver does."""
    facts = [platform.release(), platform.version()]
    if platform.system() == "Windows":
        return facts + _windows_adapters("DriverVersion")
    facts += [_read(root / name) for name in _LINUX_VERSIONS]
    return facts + [file_stamp(path) for path in _matches(root, _LINUX_DRIVERS)]


def file_stamp(path: Path) -> str:
    try:
        status = path.stat()
    except OSError:
        return str(path)
    return f"{path} {status.st_size} {status.st_mtime_ns}"


def _makers(root: Path) -> Iterator[str]:
    if shutil.which("nvidia-smi"):
        yield NVIDIA
    if platform.system() == "Darwin":
        if platform.machine() == "arm64":
            yield APPLE
    elif platform.system() == "Windows":
        for name in _windows_adapters("MatchingDeviceId"):
            yield from (maker for vendor, maker in _PCI_VENDORS.items() if f"ven_{vendor}" in name.lower())
    else:
        yield from _linux_makers(root)


def _linux_makers(root: Path) -> Iterator[str]:
    if (root / "proc/driver/nvidia/version").exists():
        yield NVIDIA
    if (root / "dev/kfd").exists():
        yield AMD
    for device in root.glob("sys/bus/pci/devices/*"):
        vendor = _read(device / "vendor").removeprefix("0x")
        if vendor in _PCI_VENDORS and _read(device / "class").startswith(_PCI_DISPLAY_CLASS):
            yield _PCI_VENDORS[vendor]
    for node in root.glob("sys/class/drm/renderD*"):
        if (node / "device/driver").resolve().name in _OTHER_DRIVERS:
            yield OTHER


def _windows_adapters(value: str) -> list[str]:
    """Returns that value of each display adapter in the registry."""
    found: list[str] = []
    if sys.platform == "win32":
        import winreg

        with (
            contextlib.suppress(OSError),
            winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _WINDOWS_ADAPTERS) as key,
        ):
            for index in range(winreg.QueryInfoKey(key)[0]):
                with contextlib.suppress(OSError), winreg.OpenKey(key, winreg.EnumKey(key, index)) as adapter:
                    found.append(str(winreg.QueryValueEx(adapter, value)[0]))
    return found


def _system32(root: Path) -> Path:
    return root / os.environ.get("SYSTEMROOT", "Windows") / "System32"


def _matches(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    found: list[Path] = []
    for pattern in patterns:
        with contextlib.suppress(OSError):
            found += folder.glob(pattern)
    return sorted(found)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
