"""A PEFT folder's LoRA weights, a layer at a time."""

import functools
import re
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from engines.adapters.config import CONFIG, read_config
from engines.errors import ModelError
from engines.formats.checkpoint import DTYPES, NOT_WEIGHTS, TensorInfo, read_header
from engines.formats.files import Files, read_json

WEIGHTS = "adapter_model.safetensors"
PICKLED = "adapter_model.bin"
FILES = (CONFIG, WEIGHTS, PICKLED)  # the last is never opened

_TENSOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<half>[AB])\.weight")
_MODULE = re.compile(
    r"(?:model\.|language_model\.model\.|model\.language_model\.)layers\.(?P<layer>\d{1,9})\."
    r"(?P<name>self_attn\.(?:q|k|v|o|qkv)_proj|mlp\.(?:gate|up|gate_up|down)_proj"
    r"|linear_attn\.(?:in_proj_(?:qkvz|qkv|z|ba|b|a)|out_proj))"
)
# Text never passes through these.
_VISION = re.compile(r"(?:model\.)?(?:vision_tower|visual|multi_modal_projector)\..*")


@dataclass(frozen=True)
class Shape:
    rank: int
    outputs: int
    inputs: int


@dataclass(frozen=True)
class _Module:
    a: TensorInfo
    b: TensorInfo
    scale: float


class Peft:
    """A PEFT adapter. Making one reads its settings and header, and refuses what isn't implemented."""

    def __init__(self, files: Files) -> None:
        if CONFIG not in files.sizes:
            raise ModelError(f"there is no {CONFIG}, so it is not a PEFT adapter")
        self._files = files
        self._config = read_config(read_json(files, CONFIG))
        self.base = self._config.base_model_name_or_path
        if WEIGHTS not in files.sizes:
            message = f"there is no {WEIGHTS}"
            if PICKLED in files.sizes:
                message += (
                    f"; {PICKLED} is a pickle, which can run code. Save it again with safe_serialization=True"
                )
            raise ModelError(message)
        entries, _ = read_header(WEIGHTS, files.sizes[WEIGHTS], functools.partial(files.read, WEIGHTS))
        halves: dict[str, dict[str, TensorInfo]] = defaultdict(dict)
        for name, entry in sorted(entries.items()):
            match = _TENSOR.fullmatch(name)
            if not match:
                raise ModelError(f"its tensor {name[:200]} is not implemented: only lora_A and lora_B are")
            halves[match["module"]][match["half"]] = entry
        self._layers: dict[int, dict[str, _Module]] = defaultdict(dict)
        for module, pair in halves.items():
            if _VISION.fullmatch(module) or not self._config.targets(module):
                continue
            match = _MODULE.fullmatch(module)
            if not match:
                raise ModelError(
                    f"LoRA on {module[:200]} is not implemented: only on a decoder layer's attention and dense MLP"
                )
            self._layers[int(match["layer"])][match["name"]] = self._module(module, pair)
        if not self._layers:
            raise ModelError(f"{WEIGHTS} has no weights for the modules that {CONFIG} targets")

    @property
    def layers(self) -> list[int]:
        return sorted(self._layers)

    def shapes(self, layer: int) -> dict[str, Shape]:
        modules = self._layers[layer].items()
        return {name: Shape(m.a.shape[0], m.b.shape[0], m.a.shape[1]) for name, m in modules}

    def part(self, layer: int) -> dict[str, Tensor]:
        """Reads each `MODULE.a`, `.b` and `.scale`, which are the same for every precision and device."""
        part = {}
        for name, module in self._layers[layer].items():
            part[f"{name}.a"] = self._read(module.a)
            part[f"{name}.b"] = self._read(module.b)
            part[f"{name}.scale"] = torch.tensor([module.scale], dtype=torch.float32)
        for name, tensor in part.items():
            if not tensor.isfinite().all():
                raise ModelError(f"layer {layer}'s {name} holds values that are not finite")
        return part

    def _module(self, name: str, pair: dict[str, TensorInfo]) -> _Module:
        rank = self._config.rank(name)
        for half, axis in (("A", 0), ("B", 1)):
            entry = pair.get(half)
            if entry is None:
                raise ModelError(f"{name} has no lora_{half}")
            if entry.dtype not in DTYPES or entry.dtype in NOT_WEIGHTS:
                raise ModelError(f"{name}.lora_{half} is {entry.dtype}, not F32, F16 or BF16")
            if len(entry.shape) != 2 or entry.shape[axis] != rank or not entry.length:
                raise ModelError(
                    f"{name}.lora_{half} has shape {list(entry.shape)}, but {CONFIG} gives it rank {rank}"
                )
        return _Module(pair["A"], pair["B"], self._config.scale(name))

    def _read(self, entry: TensorInfo) -> Tensor:
        data = self._files.read(WEIGHTS, entry.offset, entry.length)
        return torch.frombuffer(data, dtype=DTYPES[entry.dtype]).view(entry.shape)
