"""Gives a model that was built on the meta device the weights of some of its parts."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from engines.backends.ops import Ops
from engines.errors import ModelError
from engines.formats.matrix import Matrix
from engines.hf.architecture import Architecture, refusing
from engines.hf.experts import Place
from engines.hf.offloading import Offloading
from engines.hf.stand_ins import Product, StoredWeight, product, routed_experts, with_bias, zero_product
from engines.hf.weights import Kind, Weight, part_of
from engines.precision import Precision


def assemble(
    architecture: Architecture,
    weights: Mapping[str, Weight],
    parts: Collection[str],
    stored: Mapping[str, Tensor],
    precision: Precision,
    ops: Ops,
    offloading: Offloading | None = None,
) -> Any:
    """Those parts can run, in f32. A weight of theirs that isn't in `stored` is zero, and takes no memory."""
    model = architecture.build()
    _compute_buffers(model, architecture.layer_names(model), parts, ops.device)
    exact = precision is Precision.F32

    def matrix_at(place: Place) -> Matrix:
        name, expert = place
        return _matrix(weights[name], stored[name] if expert is None else stored[name][expert], precision)

    cached = offloading.attach(model, matrix_at, ops, exact) if offloading else {}

    def product_at(place: Place, matrix: Matrix | None, outputs: int) -> Product:
        if matrix is None:
            return zero_product(outputs)
        return cached.get(place) or product(ops.linear(matrix), outputs, ops, exact)

    products: dict[str, list[Product]] = {}
    for name, weight in weights.items():
        if weight.part not in parts:
            continue
        data = stored.get(weight.stored_as)
        if weight.kind is Kind.DENSE:
            zeros = torch.zeros((), device=ops.device).expand(weight.shape)
            _replace(model, name, zeros if data is None else data.to(ops.device, copy=True))
            continue
        matrices = _matrices(weight, data, precision)
        if weight.kind is not Kind.TABLE:
            products[name] = [
                product_at((name, index if weight.kind is Kind.EXPERTS else None), matrix, weight.outputs)
                for index, matrix in enumerate(matrices)
            ]
        if weight.kind is Kind.EXPERTS:
            _replace(model, name, None)
        else:
            _replace(model, name, StoredWeight.of(matrices[0], weight.shape, weight.transposed, ops.device))

    for name in products:
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        if attribute == "weight":
            module.forward = with_bias(products[name][0], module.bias)
        elif attribute == "down_proj":
            up = "gate_up_proj" if module.has_gate else "up_proj"
            module.forward = routed_experts(
                module, *(_biased(module, each, products[f"{path}.{each}"]) for each in (up, "down_proj"))
            )
    return model


def _matrices(weight: Weight, data: Tensor | None, chosen: Precision) -> Sequence[Matrix | None]:
    if data is None:
        return [None] * (weight.shape[0] if weight.kind is Kind.EXPERTS else 1)
    each = data.unbind() if weight.kind is Kind.EXPERTS else (data,)
    return [_matrix(weight, blocks, chosen) for blocks in each]


def _matrix(weight: Weight, blocks: Tensor, chosen: Precision) -> Matrix:
    return Matrix(weight.precision(chosen), weight.outputs, weight.inputs, blocks)


def _biased(experts: Any, projection: str, products: list[Product]) -> list[Product]:
    if not experts.has_bias:
        return products
    return list(map(with_bias, products, getattr(experts, f"{projection}_bias")))


def _replace(model: nn.Module, name: str, tensor: Tensor | None) -> None:
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    delattr(module, attribute)
    setattr(module, attribute, tensor)


def _compute_buffers(model: Any, layers: Sequence[str], parts: Collection[str], device: torch.device) -> None:
    """Those that no checkpoint holds, such as RoPE's frequencies. transformers fills them as it loads."""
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
        if (buffer := model.get_buffer(name)).isnan().any():
            raise ModelError(f"transformers doesn't compute {name}, and no checkpoint holds it")
        _replace(model, name, buffer.to(device))
