"""transformers' image encoder and projector, with their matrices on a backend's kernels."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, AutoModel

from engines.backends.interface import Backend, TensorOps
from engines.backends.tensors import to_hidden_states
from engines.buffers import HiddenStates
from engines.conversion.convert import convert
from engines.conversion.source import WeightSource, checkpoint_source
from engines.conversion.weight import Weight
from engines.formats.checkpoint import Checkpoint
from engines.formats.pieces import Pieces
from engines.interface import Part
from engines.vision.layouts import ImageLayout
from engines.vision.pixels import decode
from engines.vision.sizes import matrix_precision
from engines.vision.towers import TOWERS, Tile, Tower


class _KernelLinear(nn.Module):
    """Stands in for an `nn.Linear`. Everything around it computes in f32."""

    def __init__(self, multiply: Callable[[Tensor], Tensor], dtype: torch.dtype, bias: Tensor | None) -> None:
        super().__init__()
        self._multiply = multiply
        self._dtype = dtype
        self._bias = bias
        self.weight = torch.empty(0)  # some models ask it for its dtype

    def forward(self, x: Tensor) -> Tensor:
        y = self._multiply(x.reshape(-1, x.shape[-1]).to(self._dtype).contiguous()).float()
        if self._bias is not None:
            y += self._bias
        return y.view(*x.shape[:-1], -1)


class LoadedEncoder:
    """Implements `Encoder`."""

    def __init__(self, model: Any, tower: Tower, device: torch.device) -> None:
        self._model = model
        self._tower = tower
        self._device = device

    def tiles(self, data: bytes) -> list[Tile]:
        return self._tower.tiles(decode(data))

    def encode(self, tile: Tile) -> tuple[HiddenStates, ...]:
        with torch.inference_mode():
            inputs = {name: value.to(self._device) for name, value in tile.items()}
            output = self._model.get_image_features(**inputs, return_dict=True)
            return tuple(map(to_hidden_states, self._tower.levels(output)))


class BorrowedEncoder:
    """Implements `EncoderSpec`. Making one raises ModelError unless every tensor is there, in its shape."""

    def __init__(
        self, config: Mapping[str, Any], layout: ImageLayout, checkpoint: Checkpoint, exact: bool
    ) -> None:
        self._config = CONFIG_MAPPING[config["model_type"]].from_dict(_without_dtypes(config))
        self._tower = TOWERS[type(layout)](layout, self._config.vision_config)
        self._exact = exact
        model = self._skeleton()
        matrices = {f"{name}.weight" for name in _linears(model)}
        form = matrix_precision(exact)
        self._weights = {
            name: Weight(
                ((_source(checkpoint, name, tuple(tensor.shape)),),),
                form if name in matrices else None,
                allows_infinity=not tensor.shape,  # Gemma 4's bounds on activations
            )
            for name, tensor in model.state_dict().items()
        }

    def convert(self) -> dict[str, Tensor | Pieces]:
        return {name: convert(weight) for name, weight in self._weights.items()}

    def load(self, part: Part, backend: Backend) -> LoadedEncoder:
        ops = backend.tensor_ops
        model = self._skeleton()
        linears = {name: self._linear(name, part, ops) for name in _linears(model)}
        for name in linears:
            model.get_submodule(name).weight = nn.Parameter(torch.empty(1, 1))  # spares initialising it
        # The checkpoint lacks some buffers, such as RoPE's frequencies, and initialising computes them.
        model.to_empty(device=ops.device)
        model.initialize_weights()
        for name, linear in linears.items():
            model.set_submodule(name, linear)
        model.load_state_dict({name: part[name] for name in model.state_dict()})
        return LoadedEncoder(model.eval(), self._tower, ops.device)

    def _linear(self, name: str, part: Part, ops: TensorOps) -> _KernelLinear:
        (matrix,) = self._weights[f"{name}.weight"].matrices(part[f"{name}.weight"])
        bias = part[f"{name}.bias"].to(ops.device) if f"{name}.bias" in part else None
        return _KernelLinear(ops.linear(matrix), ops.activation_dtype(self._exact), bias)

    def _skeleton(self) -> Any:
        """Builds the model without weights, and keeps only what turns pixels into rows."""
        with torch.device("meta"):
            model = AutoModel.from_config(self._config, attn_implementation="sdpa")  # type: ignore[no-untyped-call]
        for name, _ in list(model.named_children()):
            if name not in self._tower.modules:
                delattr(model, name)
        return model


def _linears(model: nn.Module) -> list[str]:
    return [name for name, module in model.named_modules() if type(module) is nn.Linear]


def _without_dtypes(config: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves them out, since transformers would change torch's default for every thread as it builds a model."""
    return {
        key: _without_dtypes(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in ("dtype", "torch_dtype", "quantization_config")
    }


def _source(checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> WeightSource:
    """Finds a tensor under the name that transformers gives it now, or under one that it was published with."""
    nested = name.replace("vision_tower.", "vision_tower.vision_model.")
    names = [f"model.{name}", name, f"model.{nested}", nested]
    return checkpoint_source(checkpoint, next((n for n in names if n in checkpoint.entries), name), shape)
