"""The steps that turn a pooled vector into an embedding or a score, and the weights that they need."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from engines.backends.interface import TensorOps
from engines.conversion.source import checkpoint_source
from engines.conversion.weight import Weight
from engines.errors import ModelError
from engines.formats.checkpoint import WEIGHTS, Checkpoint, Safetensors
from engines.formats.files import Files
from engines.formats.matrix import Matrix
from engines.interface import Part
from engines.precision import Precision

Step = Callable[[Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class _Module:
    module: str  # its name in the checkpoint
    bias: bool
    folder: str = ""  # where sentence-transformers keeps it, unless it is in the model's own checkpoint

    @property
    def key(self) -> str:
        """Its name in the stored part."""
        return self.folder or self.module


@dataclass(frozen=True, kw_only=True)
class Dense(_Module):
    outputs: int


@dataclass(frozen=True, kw_only=True)
class LayerNorm(_Module):
    epsilon: float


StepSpec = Dense | LayerNorm | Step  # a step with no weights stands for itself


class _Subfolder:
    """The checkpoint of a module that has its own folder."""

    def __init__(self, files: Files, folder: str) -> None:
        self._files = files
        self._at = f"{folder}/"
        if self._at + WEIGHTS not in files.sizes:
            raise ModelError(f"there is no {self._at}{WEIGHTS}, and other formats can run code")
        self.sizes = {WEIGHTS: files.sizes[self._at + WEIGHTS]}

    def read(self, name: str, offset: int, length: int, keep: bool = False) -> bytearray:
        return self._files.read(self._at + name, offset, length, keep)


def step_weights(steps: Sequence[StepSpec], width: int, main: Checkpoint, files: Files) -> dict[str, Weight]:
    """Lists the weights of steps that begin with vectors of that width. They stay f32 at every precision."""
    weights = {}
    for step in steps:
        if not isinstance(step, _Module):
            continue
        checkpoint = Safetensors(_Subfolder(files, step.folder)) if step.folder else main
        if isinstance(step, LayerNorm):
            weights[step.key] = norm_weight(checkpoint, step.module, width, step.bias)
            continue
        shape = (step.outputs, width)
        weights[step.key] = joined(checkpoint, [f"{step.module}.weight"], shape, Precision.F32)
        if step.bias:
            weights[f"{step.key}_bias"] = joined(checkpoint, [f"{step.module}.bias"], shape[:1])
        width = step.outputs
    return weights


def norm_weight(checkpoint: Checkpoint, module: str, width: int, bias: bool) -> Weight:
    """Makes one row of a norm's weight, followed by its bias if it has one."""
    names = [f"{module}.weight", f"{module}.bias"] if bias else [f"{module}.weight"]
    return joined(checkpoint, names, (width,))


def joined(
    checkpoint: Checkpoint, names: list[str], shape: tuple[int, ...], form: Precision | None = None
) -> Weight:
    """Joins those tensors, each of that shape, by row."""
    sources = tuple(checkpoint_source(checkpoint, name, shape) for name in names)
    return Weight((sources,), form)


@dataclass(frozen=True)
class StepLoader:
    """Makes steps from one stored part, on a device. They take and give f32."""

    part: Part
    weights: Mapping[str, Weight]
    ops: TensorOps

    def step(self, spec: StepSpec) -> Step:
        if isinstance(spec, Dense):
            return self.linear(spec.key)
        if isinstance(spec, LayerNorm):
            return self.norm(spec.key, spec.epsilon)
        return spec

    def matrix(self, key: str) -> Matrix:
        (matrix,) = self.weights[key].matrices(self.part[key])
        return matrix

    def linear(self, key: str) -> Step:
        matrix = self.matrix(key)
        multiply = self.ops.linear(matrix)
        dtype = self.ops.activation_dtype(matrix.precision is Precision.F32)
        bias = self.part.get(f"{key}_bias", torch.zeros(matrix.outputs)).to(self.ops.device)
        return lambda x: multiply(x.to(dtype).contiguous()).float().add_(bias)

    def norm(self, key: str, epsilon: float) -> Step:
        shape = self.weights[key].first.shape
        rows = self.part[key].to(self.ops.device).view(-1, *shape)
        weight = rows[0]
        bias = rows[1] if len(rows) == 2 else None
        return lambda x: functional.layer_norm(x, shape, weight, bias, epsilon)
