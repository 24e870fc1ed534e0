"""Puts transformers' modules of experts behind a cache."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from engines.backends.interface import TensorOps
from engines.formats.matrix import Matrix
from engines.offload.cache import ExpertCache
from engines.offload.expert import stored_experts
from engines.offload.history import Choices, Successors


class OffloadedExperts:
    """One module's experts. `matrices` has each one's, and `mapped` says that they are views of a file."""

    def __init__(
        self, cache: ExpertCache, matrices: Sequence[Sequence[Matrix]], mapped: bool, ops: TensorOps
    ) -> None:
        self._cache = cache
        self._experts = stored_experts(matrices, mapped, ops)
        self._number = cache.add_layer(self._experts)
        self._choices: Choices | None = None  # the latest, until the next module has learnt from them
        self._previous: OffloadedExperts | None = None
        # Not the next module itself: a cycle would keep the weights after they are dropped.
        self._following: tuple[int, Successors] | None = None

    def follow(self, previous: "OffloadedExperts") -> None:
        """Lets the choices of the module that runs before this one predict which experts to read ahead."""
        if self._previous is not previous:
            self._previous = previous
            previous._following = (self._number, Successors(len(previous._experts), len(self._experts)))

    def begin(self, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Tells the cache which experts were chosen, as a hook before the module's `forward`.

        Every family passes the hidden states, the chosen experts and their weights, in that order.
        """
        chosen: Tensor = args[1] if len(args) > 1 else kwargs["top_k_index"]
        if chosen.dim() == 3:  # Switch's are one-hot, and all zero for a token beyond its expert's capacity
            chosen = chosen.nonzero()[:, 2:]
        choices = chosen.cpu().numpy()
        self._choices = choices
        self._cache.begin(self._number, choices)
        if self._previous:
            self._previous._learn(choices)
        if self._following and len(choices) and self._cache.prefetching:
            number, successors = self._following
            self._cache.prefetch(number, successors.predict(choices))

    def linear(self, expert: int, index: int) -> Callable[[Tensor], Tensor]:
        return lambda x: self._cache.take(self._number, expert)[index](x)

    def _learn(self, next_choices: Choices) -> None:
        if self._following and self._choices is not None and len(self._choices) == len(next_choices):
            _, successors = self._following
            successors.observe(self._choices, next_choices)
        self._choices = None
