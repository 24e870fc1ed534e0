"""Which part each of a model's tensors belongs to, how it is held, and how it is converted."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from engines.backends.quantize import to_blocks
from engines.backends.torch.packed_linear import packed_bytes
from engines.errors import ModelError
from engines.formats.matrix import GROUP, PANEL, blocks_shape
from engines.formats.pieces import READ_WEIGHTS, Pieces
from engines.hf.sources import Source
from engines.interface import HEAD_PART, layer_part
from engines.precision import Precision

CONVERT_ROWS = 4 * PANEL  # at a time, to stay in the cache
LARGE_TABLE = 1 << 26  # more weights than any table of positions has
# Routers, and the gates of a recurrence, where a small error changes a choice or adds up over time.
SENSITIVE = {"router", "gate", "dt_proj", "x_proj", "in_proj_a", "in_proj_b", "in_proj_ba"}


class Kind(Enum):
    DENSE = auto()  # an f32 tensor, which transformers uses as it likes
    LINEAR = auto()
    TABLE = auto()  # an embedding
    EXPERTS = auto()  # one matrix for each index of the outermost dimension


@dataclass(frozen=True)
class Weight:
    part: str
    shape: tuple[int, ...]  # as transformers has it
    kind: Kind
    stored_as: str  # its own name, or that of the weight which it is tied to
    transposed: bool = False  # [inputs, outputs]
    vocabulary: bool = False  # has a row for each token

    @property
    def outputs(self) -> int:
        return self.shape[-1 if self.transposed else -2]

    @property
    def inputs(self) -> int:
        return self.shape[-2 if self.transposed else -1]

    def precision(self, chosen: Precision) -> Precision:
        if self.vocabulary:  # four bits cost far more quality here than in a layer
            return Precision.Q8 if chosen is Precision.Q4 else chosen
        return Precision.F32 if self.kind is Kind.TABLE else chosen

    def size(self, chosen: Precision, on_core: bool) -> int:
        if self.kind is Kind.DENSE:
            return 4 * math.prod(self.shape)
        precision = self.precision(chosen)
        count = math.prod(self.shape[:-2])
        if precision.quantized and not on_core:
            return count * packed_bytes(precision, self.outputs, self.inputs)
        return count * math.prod(blocks_shape(precision, self.outputs, self.inputs))


def part_of(name: str, layers: Sequence[str]) -> str:
    return next((layer_part(i) for i, layer in enumerate(layers) if name.startswith(f"{layer}.")), HEAD_PART)


def list_weights(model: Any, layers: Sequence[str], sources: Mapping[str, Source]) -> dict[str, Weight]:
    """Of tied weights, each that the checkpoint has is used as it is there: flan-t5's differ."""
    tensors = model.state_dict(keep_vars=True)
    present = {id(tensors[name]): name for name in reversed(tensors) if name in sources}
    tokens = model.get_input_embeddings().weight.shape[0]
    weights = {}
    for name, tensor in tensors.items():
        stored_as = name if name in sources else present.get(id(tensor))
        if stored_as is None:
            raise ModelError(f"the checkpoint has no tensor {name}")
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        kind = _kind(path, module, attribute, tensor)
        output = kind is Kind.LINEAR and module is model.get_output_embeddings()
        weights[name] = Weight(
            part=part_of(name, layers),
            shape=tuple(tensor.shape),
            kind=kind,
            stored_as=stored_as,
            transposed=isinstance(module, Conv1D) or getattr(module, "is_transposed", False),
            vocabulary=output
            or (kind is Kind.TABLE and (len(tensor) >= tokens or tensor.numel() > LARGE_TABLE)),
        )
    for name, weight in weights.items():
        if weight.stored_as != name and _layout(weight) != _layout(weights[weight.stored_as]):
            raise ModelError(f"{name} is tied to {weight.stored_as} in a way that is not supported")
    return weights


def _layout(weight: Weight) -> tuple[bool, bool, Precision]:
    return weight.kind is Kind.DENSE, weight.transposed, weight.precision(Precision.Q4)


def _kind(path: str, module: nn.Module, attribute: str, tensor: Tensor) -> Kind:
    if attribute == "weight" and isinstance(module, nn.Embedding):
        return Kind.TABLE
    if attribute == "weight" and _only_multiplies(module):
        sensitive = min(tensor.shape) < PANEL or not SENSITIVE.isdisjoint(path.split("."))
        return Kind.DENSE if sensitive else Kind.LINEAR
    # transformers gives this flag to the modules that follow its common layout for experts.
    if attribute in ("gate_up_proj", "up_proj", "down_proj") and hasattr(module, "is_transposed"):
        return Kind.EXPERTS
    return Kind.DENSE


def _only_multiplies(module: nn.Module) -> bool:
    """Other subclasses of Linear do more in `forward`, which would be lost when it is replaced."""
    kind = type(module)
    return kind.forward in (nn.Linear.forward, Conv1D.forward) or kind.__name__ == "FalconLinear"


def convert(name: str, weight: Weight, source: Source, chosen: Precision) -> Tensor | Pieces:
    """A matrix is read only as its pieces are asked for."""

    def slices(step: int) -> Iterator[Tensor]:
        for some in source(step):
            total = (rows := some.float()).sum()
            # Outside matrices, an infinity may be a bound that is not in use.
            if total.isnan() or (total.isinf() and weight.kind is not Kind.DENSE):
                raise ModelError(f"{name} holds values that are not finite: the checkpoint is damaged")
            yield rows

    step = max(1, READ_WEIGHTS // math.prod(weight.shape[1:]))
    if weight.kind is Kind.DENSE:
        return torch.cat(list(slices(step))).view(weight.shape)

    precision = weight.precision(chosen)
    shape = (*weight.shape[:-2], *blocks_shape(precision, weight.outputs, weight.inputs))

    def experts() -> Iterator[Tensor]:
        for (matrix,) in slices(1):
            blocks = torch.empty(shape[1:], dtype=torch.uint8)
            _fill(blocks, precision, matrix.T if weight.transposed else matrix)
            yield blocks

    def single() -> Iterator[Tensor]:
        blocks = torch.empty(shape, dtype=torch.uint8)
        dimension, edge = (1, GROUP) if weight.transposed else (0, PANEL)
        count = max(1, step // edge)
        for some, rows in zip(blocks.split(count, dimension), slices(count * edge), strict=True):
            _fill(some, precision, rows.T if weight.transposed else rows)
        yield blocks

    return Pieces(shape, experts() if weight.kind is Kind.EXPERTS else single())


def _fill(blocks: Tensor, precision: Precision, matrix: Tensor) -> None:
    for panels, rows in zip(blocks.split(CONVERT_ROWS // PANEL), matrix.split(CONVERT_ROWS), strict=True):
        panels.copy_(to_blocks(precision, rows.contiguous()))
