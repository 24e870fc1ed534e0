"""From a text's hidden states, [tokens, width], to one vector. The names are sentence-transformers'."""

import math
from collections.abc import Callable

import torch
from torch import Tensor


def _weighted_mean(hidden: Tensor) -> Tensor:
    weights = torch.arange(1, len(hidden) + 1, dtype=hidden.dtype, device=hidden.device)
    return weights @ hidden / weights.sum()


POOLINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "cls": lambda hidden: hidden[0],
    "max": lambda hidden: hidden.amax(dim=0),
    "mean": lambda hidden: hidden.mean(dim=0),
    "mean_sqrt_len_tokens": lambda hidden: hidden.sum(dim=0) / math.sqrt(len(hidden)),
    "weightedmean": _weighted_mean,
    "lasttoken": lambda hidden: hidden[-1],
}
