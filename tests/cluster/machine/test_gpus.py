"""Finding GPUs without their drivers, and what `doctor` says to install for each."""

import platform
import shutil
import tomllib
from pathlib import Path

import pytest

from cluster.machine import gpus, install
from cluster.machine.gpus import driver_apis, driver_facts
from cluster.machine.health import hardware_warnings
from cluster.machine.install import install_advice
from engines.backends.libraries import LIBRARIES, Library

REPOSITORY = Path(__file__).parents[3]


def card(vendor, kind="0x030000"):
    folder = f"sys/bus/pci/devices/{vendor}"
    return {f"{folder}/vendor": f"0x{vendor}\n", f"{folder}/class": f"{kind}\n"}


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def commands(root):
    return [line.strip() for line in install_advice(root) if "pip install" in line]


@pytest.fixture(autouse=True)
def bare_linux(tmp_path, monkeypatch):
    """Each library's folder is under `tmp_path`, if a test writes one."""
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    monkeypatch.setattr(shutil, "which", lambda _: None)

    def folder(library):
        return tmp_path / library.package if (tmp_path / library.package).exists() else None

    monkeypatch.setattr(Library, "folder", folder)


@pytest.mark.parametrize(
    ("files", "flags", "warns"),
    [
        (card("10de", "0x030200") | card("8086") | {"dev/nvidiactl": ""}, ["CUDA", "VULKAN"], True),
        (card("1002") | {"dev/kfd": ""}, ["VULKAN", "HIP"], True),
        (card("1002"), ["VULKAN"], False),
        (card("8086") | {"dev/dri/renderD128": ""}, ["VULKAN"], False),
        (card("8086", "0x020000") | card("1a03"), [], False),  # a network card, and a server's console
    ],
)
def test_each_gpu_on_linux_gets_its_line(tmp_path, files, flags, warns):
    write(tmp_path, files)
    assert [line.split()[0] for line in commands(tmp_path)] == [f'CMAKE_ARGS="-DGGML_{f}=ON"' for f in flags]
    assert any("GPU" in warning for warning in hardware_warnings([], True, tmp_path)) == warns
    assert not any("GPU" in warning for warning in hardware_warnings([], False, tmp_path))


def test_an_arm_boards_gpu_is_found_by_its_driver(tmp_path):
    device = tmp_path / "sys/class/drm/renderD128/device"
    device.mkdir(parents=True)
    (device / "driver").symlink_to(tmp_path / "sys/bus/platform/drivers/panthor")
    assert "a Vulkan GPU" in install_advice(tmp_path)[0]


def test_there_is_no_advice_once_ggml_is_built_for_the_gpu(tmp_path):
    write(
        tmp_path, card("8086") | {"llama_cpp/lib/libggml-cpu.so": "", "llama_cpp/lib/libggml-cuda.so.1": ""}
    )
    assert LIBRARIES["ggml"].gpu_apis() == {"cuda"} and commands(tmp_path)
    write(tmp_path, {"llama_cpp/lib/libggml-vulkan.so": ""})
    assert install_advice(tmp_path) == []


def test_a_mac_is_told_of_mlx_and_metal(tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    mlx, metal = commands(tmp_path)
    assert mlx.startswith('pip install "mlx') and "-DGGML_METAL=ON" in metal


def test_windows_gets_a_line_for_powershell(tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    monkeypatch.delenv("SYSTEMROOT", raising=False)
    monkeypatch.setattr(gpus, "_windows_adapters", lambda _: [r"PCI\VEN_8086&DEV_56A0", r"ROOT\BasicDisplay"])
    write(tmp_path, {"Windows/System32/vulkan-1.dll": ""})
    (line,) = commands(tmp_path)
    assert line.startswith('$env:CMAKE_ARGS = "-DGGML_VULKAN=ON"; pip install')
    assert driver_apis(tmp_path) == {"vulkan"}


@pytest.mark.parametrize(
    "name", ["sys/module/nvidia/version", "usr/lib/x86_64-linux-gnu/libvulkan_radeon.so"]
)
def test_a_new_driver_shows(tmp_path, name):
    write(tmp_path, {name: "1"})
    before = driver_facts(tmp_path)
    write(tmp_path, {name: "2.0"})
    assert driver_facts(tmp_path) != before


def test_the_lines_install_the_versions_of_the_extras_and_the_manual():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    assert install.GGML_REQUIREMENT in project["optional-dependencies"]["ggml"]
    assert any(line.startswith(install.MLX_REQUIREMENT + ";") for line in project["dependencies"])
    manual = (REPOSITORY / "docs/install.md").read_text()
    assert all(install._ggml_line(api) in manual for api in ("cuda", "hip", "vulkan", "metal"))
