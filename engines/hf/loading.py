"""Puts one part's weights on a device, ready for any model that is assembled from them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from engines.backends.interface import TensorOps
from engines.formats.matrix import Matrix
from engines.hf.experts import Place
from engines.hf.offloading import OffloadedExperts
from engines.hf.stand_ins import Product, StoredWeight, product, zero_product
from engines.hf.tensors import HfTensor, TensorKind
from engines.interface import Part
from engines.offload.cache import ExpertCache
from engines.precision import Precision


@dataclass(frozen=True)
class LoadedTensor:
    value: Tensor | None  # what its module holds in its place; None for a stack of experts
    products: tuple[Product, ...] = ()  # one for each matrix that the module multiplies by


@dataclass(frozen=True)
class LoadedPart:
    """One part on a device. It refers to no module of transformers, so it can go into any later shard."""

    tensors: dict[str, LoadedTensor]
    offloaded: dict[str, OffloadedExperts] = field(default_factory=dict)  # by the path of their module


class HfPartLoader:
    """Loads the tensors whose values one stored part holds."""

    def __init__(
        self, tensors: Mapping[str, HfTensor], part: Part, precision: Precision, ops: TensorOps
    ) -> None:
        self._tensors = tensors
        self._part = part
        self._ops = ops
        self._exact = precision is Precision.F32
        self._matrices = {
            name: tensor.weight(precision).matrices(part[tensor.stored_as])
            for name, tensor in tensors.items()
            if tensor.kind is not TensorKind.DENSE
        }
        self._offloaded: dict[str, OffloadedExperts] = {}
        self._cached_products: dict[Place, Product] = {}

    def offload(self, path: str, experts: list[list[Place]], cache: ExpertCache, mapped: bool) -> None:
        """Leaves one module's experts behind the cache. `mapped` says that the part is a mapped file."""
        matrices = [[self._matrices[name][index] for name, index in places] for places in experts]
        offloaded = OffloadedExperts(cache, matrices, mapped, self._ops)
        self._offloaded[path] = offloaded
        for expert, places in enumerate(experts):
            for index, place in enumerate(places):
                outputs = matrices[expert][index].outputs
                multiply = offloaded.linear(expert, index)
                self._cached_products[place] = product(multiply, outputs, self._ops, self._exact)

    def load(self) -> LoadedPart:
        loaded = {name: self._load(name, tensor) for name, tensor in self._tensors.items()}
        return LoadedPart(loaded, self._offloaded)

    def _load(self, name: str, tensor: HfTensor) -> LoadedTensor:
        device = self._ops.device
        if tensor.kind is TensorKind.DENSE:
            return LoadedTensor(self._part[tensor.stored_as].to(device, copy=True))
        matrices = self._matrices[name]
        value = _stand_in(tensor, matrices[0], device)
        if tensor.kind is TensorKind.TABLE:
            return LoadedTensor(value)
        products = (self._product((name, index), matrix) for index, matrix in enumerate(matrices))
        return LoadedTensor(value, tuple(products))

    def _product(self, place: Place, matrix: Matrix) -> Product:
        if place in self._cached_products:
            return self._cached_products[place]
        return product(self._ops.linear(matrix), matrix.outputs, self._ops, self._exact)


def zero_tensor(tensor: HfTensor, device: torch.device) -> LoadedTensor:
    """Returns zeros in that tensor's place. They take no memory."""
    if tensor.kind is TensorKind.DENSE:
        return LoadedTensor(torch.zeros((), device=device).expand(tensor.shape))
    value = _stand_in(tensor, None, device)
    if tensor.kind is TensorKind.TABLE:
        return LoadedTensor(value)
    weight = tensor.weight(Precision.F32)
    return LoadedTensor(value, (zero_product(weight.outputs_each),) * weight.count)


def _stand_in(tensor: HfTensor, matrix: Matrix | None, device: torch.device) -> Tensor | None:
    if tensor.kind is TensorKind.EXPERTS:
        return None
    return StoredWeight.of(matrix, tensor.shape, tensor.transposed, device)
