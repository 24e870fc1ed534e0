"""Which part each of a model's tensors belongs to, and how it is held."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from engines.conversion.source import WeightSource
from engines.conversion.weight import Weight, vocabulary_precision
from engines.errors import ModelError
from engines.formats.matrix import PANEL
from engines.hf.sources import Reader
from engines.interface import HEAD_PART, layer_part
from engines.precision import Precision

LARGE_TABLE = 1 << 26  # more weights than any table of positions has
# Routers, and the gates of a recurrence, where a small error changes a choice or adds up over time.
SENSITIVE = {"router", "gate", "dt_proj", "x_proj", "in_proj_a", "in_proj_b", "in_proj_ba"}


class TensorKind(Enum):
    DENSE = auto()  # an f32 tensor, which transformers uses as it likes
    LINEAR = auto()
    TABLE = auto()  # an embedding
    EXPERTS = auto()  # one matrix for each index of the outermost dimension


@dataclass(frozen=True)
class HfTensor:
    """One entry of the model's state dict."""

    source: WeightSource  # its own values, or those of the tensor that it is tied to
    kind: TensorKind
    part: str  # that uses it
    stored_in: str  # the part that holds its values. It differs where a layer is tied to another.
    transposed: bool  # [inputs, outputs]
    vocabulary: bool  # has a row for each token

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    @property
    def stored_as(self) -> str:
        return self.source.name

    def weight(self, chosen: Precision) -> Weight:
        """Says how it is stored when the model has that precision."""
        groups = ((self.source,),)
        if self.kind is TensorKind.DENSE:
            return Weight(groups, allows_infinity=True)
        indexed = self.kind is TensorKind.EXPERTS
        return Weight(groups, self.precision(chosen), transposed=self.transposed, indexed=indexed)

    def precision(self, chosen: Precision) -> Precision:
        if self.vocabulary:
            return vocabulary_precision(chosen)
        return Precision.F32 if self.kind is TensorKind.TABLE else chosen


def part_of(name: str, layers: Sequence[str]) -> str:
    for index, layer in enumerate(layers):
        if name.startswith(f"{layer}."):
            return layer_part(index)
    return HEAD_PART


def list_tensors(model: Any, layers: Sequence[str], readers: Mapping[str, Reader]) -> dict[str, HfTensor]:
    """Describes each of the model's tensors.

    Of tied ones, each that the checkpoint has is used as it is there: flan-t5's differ.
    """
    state = model.state_dict(keep_vars=True)
    present = {id(state[name]): name for name in reversed(state) if name in readers}
    tokens = model.get_input_embeddings().weight.shape[0]
    tensors = {}
    for name, value in state.items():
        stored_as = name if name in readers else present.get(id(value))
        if stored_as is None:
            raise ModelError(f"the checkpoint has no tensor {name}")
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        kind = _kind(path, module, attribute, value)
        is_output = kind is TensorKind.LINEAR and module is model.get_output_embeddings()
        is_token_table = kind is TensorKind.TABLE and (len(value) >= tokens or value.numel() > LARGE_TABLE)
        tensors[name] = HfTensor(
            source=WeightSource(stored_as, tuple(value.shape), readers[stored_as]),
            kind=kind,
            part=part_of(name, layers),
            stored_in=part_of(stored_as, layers),
            transposed=isinstance(module, Conv1D) or getattr(module, "is_transposed", False),
            vocabulary=is_output or is_token_table,
        )
    for name, tensor in tensors.items():
        if _layout(tensor) != _layout(tensors[tensor.stored_as]):
            raise ModelError(f"{name} is tied to {tensor.stored_as} in a way that is not supported")
    return tensors


def _layout(tensor: HfTensor) -> tuple[bool, bool, Precision]:
    return tensor.kind is TensorKind.DENSE, tensor.transposed, tensor.precision(Precision.Q4)


def _kind(path: str, module: nn.Module, attribute: str, tensor: Tensor) -> TensorKind:
    if attribute == "weight" and isinstance(module, nn.Embedding):
        return TensorKind.TABLE
    if attribute == "weight" and _only_multiplies(module):
        sensitive = min(tensor.shape) < PANEL or not SENSITIVE.isdisjoint(path.split("."))
        return TensorKind.DENSE if sensitive else TensorKind.LINEAR
    # transformers gives this flag to the modules that follow its common layout for experts.
    if attribute in ("gate_up_proj", "up_proj", "down_proj") and hasattr(module, "is_transposed"):
        return TensorKind.EXPERTS
    return TensorKind.DENSE


def _only_multiplies(module: nn.Module) -> bool:
    """Says whether `forward` can be replaced. Other subclasses of Linear do more there, which would be lost."""
    kind = type(module)
    return kind.forward in (nn.Linear.forward, Conv1D.forward) or kind.__name__ == "FalconLinear"
