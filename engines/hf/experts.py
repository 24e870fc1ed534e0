"""Which of a model's weights are routed experts."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from engines.hf.tensors import HfTensor, TensorKind
from engines.interface import HEAD_PART

# Switch Transformers has a module for each expert, where most families have one stack for all.
_OWN_MODULE = re.compile(r"(.+\.experts)\.expert_(\d+)\..+")
_CHOSEN_SETTINGS = ("num_experts_per_tok", "top_k_experts", "moe_topk")

# A stored matrix: a tensor's name and its index in a stack, or else 0.
Place = tuple[str, int]


def find_experts(tensors: Mapping[str, HfTensor]) -> dict[str, dict[str, list[list[Place]]]]:
    """Returns the matrices of each expert, by part and then by the path of their module, in the model's order."""
    modules: dict[tuple[str, str], dict[int, list[Place]]] = defaultdict(lambda: defaultdict(list))
    for name, tensor in tensors.items():
        if tensor.stored_as != name or tensor.part == HEAD_PART:
            continue
        match = _OWN_MODULE.fullmatch(name)
        if tensor.kind is TensorKind.EXPERTS:
            path = name.rpartition(".")[0]
            for expert in range(tensor.shape[0]):
                modules[tensor.part, path][expert].append((name, expert))
        elif tensor.kind is TensorKind.LINEAR and match:
            modules[tensor.part, match[1]][int(match[2])].append((name, 0))
    parts: dict[str, dict[str, list[list[Place]]]] = {}
    for (part, path), experts in modules.items():
        parts.setdefault(part, {})[path] = [experts[index] for index in sorted(experts)]
    return parts


def chosen_experts(config: Any) -> int:
    """Returns how many of a module's experts one token goes through."""
    stated = (getattr(config, name, None) for name in _CHOSEN_SETTINGS)
    return next((count for count in stated if isinstance(count, int) and count > 0), 1)
