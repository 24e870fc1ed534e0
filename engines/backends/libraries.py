"""The library behind each backend, and what can be known of it without starting a driver."""

import importlib.util
import pkgutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from engines.backends.sizes import GGML, MLX, TORCH

GPU_APIS = ("cuda", "hip", "metal", "vulkan")
_NATIVE_SUFFIXES = {".so", ".dylib", ".dll", ".pyd", ".metallib"}


@dataclass(frozen=True)
class Library:
    backend: str
    backend_class: str  # as "module:Class". It is imported only when it is needed.
    package: str
    device_kinds: tuple[str, ...]  # how the names of its GPUs begin

    def load(self) -> Any:
        """Returns the backend's class, which has the static methods `devices` and `describe`."""
        return pkgutil.resolve_name(self.backend_class)

    def folder(self) -> Path | None:
        """Returns the package's folder, or None if it is not installed."""
        spec = importlib.util.find_spec(self.package)
        folders = spec.submodule_search_locations if spec else None
        return Path(next(iter(folders))) if folders else None

    def native_files(self) -> list[Path]:
        folder = self.folder()
        if folder is None:
            return []
        paths = [*folder.glob("*"), *folder.glob("lib/*")]
        return sorted(path for path in paths if _NATIVE_SUFFIXES.intersection(path.suffixes))

    def gpu_apis(self) -> set[str]:
        """Returns those of GPU_APIS that this build of the library was made for."""
        if self.folder() is None:
            return set()
        if self.backend == TORCH:
            return _torch_apis()
        if self.backend == MLX:
            return {"metal"} if sys.platform == "darwin" else set()
        names = [path.name for path in self.native_files()]
        return {api for api in GPU_APIS if any(f"ggml-{api}" in name for name in names)}


LIBRARIES = {
    GGML: Library(GGML, "engines.backends.ggml.backend:GgmlBackend", "llama_cpp", ("cuda", "mps", "vulkan")),
    MLX: Library(MLX, "engines.backends.mlx.backend:MlxBackend", "mlx", ("mps",)),
    TORCH: Library(TORCH, "engines.backends.devices:TorchDevices", "torch", ("cuda", "mps")),
}


def _torch_apis() -> set[str]:
    built = {"cuda": torch.version.cuda, "hip": torch.version.hip, "metal": torch.backends.mps.is_built()}
    return {api for api, present in built.items() if present}
