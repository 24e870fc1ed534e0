"""Puts transformers' modules of experts behind a cache."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from engines.backends.ops import Ops
from engines.formats.matrix import Matrix
from engines.hf.experts import Place
from engines.hf.stand_ins import Product, product
from engines.offload.cache import ExpertCache
from engines.offload.expert import stored_experts
from engines.offload.history import Choices, Successors


class Offloading:
    """For one shard. `modules` is from `find_experts`, and `mapped` says that the parts are mapped files."""

    def __init__(
        self, cache: ExpertCache, modules: Mapping[str, Sequence[Sequence[Place]]], mapped: bool
    ) -> None:
        self._cache = cache
        self._modules = modules
        self._mapped = mapped

    def attach(
        self, model: Any, matrix_at: Callable[[Place], Matrix], ops: Ops, exact: bool
    ) -> dict[Place, Product]:
        """Gives what stands in for each of the experts' matrices."""
        products: dict[Place, Product] = {}
        before = None
        for path, experts in self._modules.items():
            matrices = [[matrix_at(place) for place in expert] for expert in experts]
            layer = before = _Layer(self._cache, matrices, self._mapped, ops, before)
            model.get_submodule(path).register_forward_pre_hook(layer.begin, with_kwargs=True)
            for number, places in enumerate(experts):
                for index, place in enumerate(places):
                    outputs = matrices[number][index].outputs
                    products[place] = product(layer.linear(number, index), outputs, ops, exact)
        return products


class _Layer:
    def __init__(
        self,
        cache: ExpertCache,
        matrices: Sequence[Sequence[Matrix]],
        mapped: bool,
        ops: Ops,
        before: "_Layer | None",
    ) -> None:
        self._cache = cache
        self._before = before
        self._experts = stored_experts(matrices, mapped, ops)
        self._number = cache.add_layer(self._experts)
        self._choices: Choices | None = None  # the latest, until the next layer has learnt from them
        # Not the next layer itself: a cycle would keep the weights after the shard is dropped.
        self._following: tuple[int, Successors] | None = None
        if before:
            before._following = self._number, Successors(len(before._experts), len(self._experts))

    def begin(self, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Every family passes the hidden states, the chosen experts and their weights, in that order."""
        chosen: Tensor = args[1] if len(args) > 1 else kwargs["top_k_index"]
        if chosen.dim() == 3:  # Switch's are one-hot, and all zero for a token beyond its expert's capacity
            chosen = chosen.nonzero()[:, 2:]
        self._choices = choices = chosen.cpu().numpy()
        self._cache.begin(self._number, choices)
        before = self._before
        if before and before._following:
            if before._choices is not None and len(before._choices) == len(choices):
                before._following[1].observe(before._choices, choices)
            before._choices = None
        if self._following and len(choices) and self._cache.guessing:
            number, successors = self._following
            self._cache.prefetch(number, successors.guess(choices))

    def linear(self, expert: int, index: int) -> Callable[[Tensor], Tensor]:
        return lambda x: self._cache.take(self._number, expert)[index](x)
