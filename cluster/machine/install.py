"""What to install so that this machine's GPU runs at its best."""

import platform
from pathlib import Path

from cluster.machine.gpus import AMD, APPLE, NVIDIA, SystemGpu, system_gpus
from cluster.machine.limits import ROOT
from engines.backends.libraries import LIBRARIES
from engines.backends.sizes import GGML, MLX

# As the extras `ggml` and `mlx` pin them. pip must build anew: its cache doesn't know of CMAKE_ARGS.
GGML_REQUIREMENT = "llama-cpp-python==0.3.38"
MLX_REQUIREMENT = "mlx>=0.32.5,<0.33"
_GGML_BUILDS = {
    "cuda": ("CUDA", "NVIDIA's driver and the CUDA Toolkit"),
    "hip": ("HIP", "ROCm 6.3 or later, with hipBLAS and rocBLAS"),
    "vulkan": ("Vulkan", "a Vulkan driver and the Vulkan SDK (on Debian: libvulkan-dev glslc spirv-headers)"),
    "metal": ("Metal", "Xcode's command line tools"),
}


def install_advice(root: Path = ROOT) -> list[str]:
    """Returns lines of advice for the best GPU here, unless a backend that is tuned for it is installed."""
    gpus = system_gpus(root)
    if not gpus:
        return []
    gpu = gpus[0]
    apis = _apis_for(gpu)
    if LIBRARIES[GGML].gpu_apis().intersection(apis) or LIBRARIES[MLX].gpu_apis().intersection(apis):
        return []
    lines = [f"This machine has {gpu.phrase}. To install a backend that is tuned for it, run one of these:"]
    if gpu.maker == APPLE:
        lines += ["  MLX:", f'    pip install "{MLX_REQUIREMENT}"']
    for api in apis:
        name, needs = _GGML_BUILDS[api]
        lines += [f"  ggml with {name}, which needs a C++ compiler and {needs}:", f"    {_ggml_line(api)}"]
    return lines


def _apis_for(gpu: SystemGpu) -> list[str]:
    """Lists the APIs that reach the GPU, the best first. ROCm supports only some of AMD's."""
    if gpu.maker == APPLE:
        return ["metal"]
    if gpu.maker == NVIDIA:
        return ["cuda", "vulkan"]
    return ["vulkan", "hip"] if gpu.maker == AMD and gpu.apis else ["vulkan"]


def _ggml_line(api: str) -> str:
    flag = f"-DGGML_{api.upper()}=ON"
    # Its other dependencies are Ringlet's too, and must not be installed again.
    command = f"pip install --force-reinstall --no-deps --no-cache-dir {GGML_REQUIREMENT} diskcache"
    if platform.system() == "Windows":
        return f'$env:CMAKE_ARGS = "{flag}"; {command}'
    return f'CMAKE_ARGS="{flag}" {command}'
