"""A quantized checkpoint, read as if each of its matrices were one tensor of a GGUF."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from engines.conversion.quantized.matrices import UNPACKED
from engines.conversion.quantized.tools import TOOLS
from engines.formats.checkpoint import Checkpoint
from engines.precision import CONVERTED

_ROUTER = re.compile(r"\.(gate|router|router\.layer)\.weight$")  # always held as f32, which loses nothing


def quantization_of(config: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]] | None:
    """Returns the tool that quantized a checkpoint, and its settings. MLX doesn't name itself."""
    settings = config.get("quantization_config") or config.get("quantization")
    if not settings:
        return None
    if not isinstance(settings, Mapping):
        return "another tool", {}
    unnamed = "mlx" if "group_size" in settings and "quantization" in config else "another tool"
    return str(settings.get("quant_method", unnamed)), settings


class QuantizedCheckpoint:
    """Each matrix is a tensor named `weight`, of the type of GGUF's that holds it exactly, if one does."""

    def __init__(self, stored: Checkpoint, tool: str, settings: Mapping[str, Any]) -> None:
        self._stored = stored
        self._matrices = {f"{module}.weight": matrix for module, matrix in TOOLS[tool](stored, settings)}
        self.entries = dict(stored.entries)
        for name, matrix in self._matrices.items():
            shape = (matrix.outputs, matrix.inputs)
            self.entries[name] = replace(stored.entries[matrix.stored_name], dtype=matrix.kind, shape=shape)
        converted = any(
            matrix.kind == UNPACKED and not _ROUTER.search(name) for name, matrix in self._matrices.items()
        )
        self.precision = tool + CONVERTED if converted else tool

    def rows(self, name: str, start: int, end: int, keep: bool = False) -> Tensor:
        if name not in self._matrices:
            return self._stored.rows(name, start, end, keep)
        return self._matrices[name].read(start, end).values()

    def raw_rows(self, name: str, start: int, end: int) -> Tensor:
        if name not in self._matrices:
            return self._stored.raw_rows(name, start, end)
        matrix = self._matrices[name]
        return matrix.read(start, end).as_ggml(matrix.kind, name)
