"""Which of a model's weights are routed experts."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from engines.hf.weights import Kind, Weight
from engines.interface import HEAD_PART

# Switch Transformers has a module for each expert, where most families have one stack for all.
_OWN_MODULE = re.compile(r"(.+\.experts)\.expert_(\d+)\..+")
_CHOSEN_SETTINGS = ("num_experts_per_tok", "top_k_experts", "moe_topk")

# A stored matrix: a weight's name and, in a stack, its index.
Place = tuple[str, int | None]


def find_experts(weights: Mapping[str, Weight]) -> dict[str, list[list[Place]]]:
    """For each module of experts, in the model's order, the matrices of each expert."""
    found: dict[str, dict[int, list[Place]]] = defaultdict(lambda: defaultdict(list))
    for name, weight in weights.items():
        if weight.stored_as != name or weight.part == HEAD_PART:
            continue
        if weight.kind is Kind.EXPERTS:
            for expert in range(weight.shape[0]):
                found[name.rpartition(".")[0]][expert].append((name, expert))
        elif weight.kind is Kind.LINEAR and (match := _OWN_MODULE.fullmatch(name)):
            found[match[1]][int(match[2])].append((name, None))
    return {path: [experts[index] for index in sorted(experts)] for path, experts in found.items()}


def chosen_experts(config: Any) -> int:
    """How many of a module's experts one token goes through."""
    stated = (getattr(config, name, None) for name in _CHOSEN_SETTINGS)
    return next((count for count in stated if isinstance(count, int) and count > 0), 1)
