"""Gives a model that was built on the meta device the weights of some of its parts."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from engines.errors import ModelError
from engines.hf.architecture import Architecture, refusing
from engines.hf.loading import LoadedTensor, zero_tensor
from engines.hf.stand_ins import Product, routed_experts, with_bias
from engines.hf.tensors import HfTensor, part_of


def assemble(
    architecture: Architecture,
    tensors: Mapping[str, HfTensor],
    parts: Collection[str],
    loaded: Mapping[str, LoadedTensor],
    device: torch.device,
) -> Any:
    """Returns a model in which those parts can run, in f32. A tensor of theirs that isn't in `loaded` is zero."""
    model = architecture.build()
    _compute_buffers(model, architecture.layer_names(model), parts, device)
    products = {}
    for name, tensor in tensors.items():
        if tensor.part in parts:
            own = loaded.get(name) or zero_tensor(tensor, device)
            _replace(model, name, own.value)
            if own.products:
                products[name] = own.products

    # The biases are in place only now.
    for name in products:
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        if attribute == "weight":
            module.forward = with_bias(products[name][0], module.bias)
        elif attribute == "down_proj":
            up_name = "gate_up_proj" if module.has_gate else "up_proj"
            up = _biased(module, up_name, products[f"{path}.{up_name}"])
            down = _biased(module, "down_proj", products[name])
            module.forward = routed_experts(module, up, down)
    return model


def _biased(experts: Any, projection: str, products: Sequence[Product]) -> Sequence[Product]:
    if not experts.has_bias:
        return products
    return list(map(with_bias, products, getattr(experts, f"{projection}_bias")))


def _replace(model: nn.Module, name: str, tensor: Tensor | None) -> None:
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    delattr(module, attribute)
    setattr(module, attribute, tensor)


def _compute_buffers(model: Any, layers: Sequence[str], parts: Collection[str], device: torch.device) -> None:
    """Has transformers fill the buffers that no checkpoint holds, such as RoPE's frequencies."""
    names = []
    for name, buffer in list(model.named_non_persistent_buffers(remove_duplicate=False)):
        if part_of(name, layers) in parts:
            path, _, attribute = name.rpartition(".")
            blank = torch.full_like(buffer, torch.nan if buffer.is_floating_point() else 0, device="cpu")
            setattr(model.get_submodule(path), attribute, blank)
            names.append(name)
    for parameter in model.parameters():
        parameter._is_hf_initialized = True
    with refusing("compute this model's buffers"):
        model.initialize_weights()
    for name in names:
        buffer = model.get_buffer(name)
        if buffer.isnan().any():
            raise ModelError(f"transformers doesn't compute {name}, and no checkpoint holds it")
        _replace(model, name, buffer.to(device))
