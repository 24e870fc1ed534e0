"""Learns what a model's settings don't say, by running it on a few tokens."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from engines.errors import ModelError
from engines.hf.runners import Runner
from engines.hf.slots import State

CHECK_PIECES = (5, 1, 4, 1, 1)
# Of the logits' spread. Rounding activations to 8 or 16 bits magnifies differences in the last bit.
EXACT_TOLERANCE = 1e-3
ROUNDED_TOLERANCE = 0.1


@dataclass(frozen=True)
class Measures:
    width: int
    vocab_size: int
    # For each layer, how many values it returns after its hidden states, or None if not in a tuple.
    extras: list[int | None]
    token_values: list[int]  # what one more token adds to each piece of a sequence's state
    fixed_values: int  # the rest of that state: recurrences and convolutions


@torch.no_grad()
def measure(runner: Runner, model: Any, layers: Sequence[str]) -> Measures:
    """The model's weights may all be zero."""
    outputs: dict[Any, Any] = {}
    modules = [model.get_submodule(name) for name in layers]
    attributes = _tensor_attributes(modules)
    for module in modules:
        module.register_forward_hook(lambda layer, _, output: outputs.update({layer: output}))

    def run(count: int) -> tuple[list[int], int]:
        state = State()
        logits = runner.run(state, torch.zeros(count, 1, dtype=torch.long), 1, count)
        return _state_values(state), logits.shape[1]

    (short, _), (long, vocab_size) = run(2), run(3)
    # RecurrentGemma keeps its recurrence in its modules, where all sequences would share it.
    if _tensor_attributes(modules) != attributes:
        family = model.config.model_type
        raise ModelError(f"{family} models are not supported: their state is not in transformers' cache")
    token_values = [after - before for before, after in zip(short, long, strict=True)]
    returned = [outputs.get(module) for module in modules]
    extras = [len(output) - 1 if isinstance(output, tuple | list) else None for output in returned]
    return Measures(
        width=next(_tensors(returned)).shape[-1],
        vocab_size=vocab_size,
        extras=extras,
        token_values=token_values,
        fixed_values=max(0, sum(short) - 2 * sum(token_values)),
    )


def _tensor_attributes(layers: Sequence[nn.Module]) -> int:
    modules = (module for layer in layers for module in layer.modules())
    return sum(isinstance(value, Tensor) for module in modules for value in vars(module).values())


def _state_values(state: State) -> list[int]:
    cache = state.cache
    caches = [cache] if state.encoded is None else [cache.self_attention_cache, cache.cross_attention_cache]
    pieces = [state.encoded, *(vars(layer) for each in caches for layer in each.layers)]
    return [sum(tensor.numel() for tensor in _tensors(piece)) for piece in pieces]


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(inner)


@torch.no_grad()
def check_state(runner: Runner, model: Any, vocab_size: int, device: torch.device, exact: bool) -> None:
    """Two sequences that take turns, in pieces, must each get what one plain call gives."""
    length = sum(CHECK_PIECES)
    tokens = torch.randint(vocab_size, (2, length, 1), generator=torch.Generator().manual_seed(0)).to(device)
    states = State(), State()
    turns = [
        torch.stack(
            [runner.run(state, rows, len(rows), length) for state, rows in zip(states, both, strict=True)]
        )
        for both in tokens.split(list(CHECK_PIECES), dim=1)
    ]
    plain = torch.cat([model(input_ids=rows.T, use_cache=False, return_dict=True).logits for rows in tokens])
    errors = (torch.cat(turns, dim=1) - plain).std(dim=2) / plain.std(dim=2).clamp(min=1e-9)
    # Rounding can send a token to another expert, so a few rows may be far off.
    if not (errors.max() <= EXACT_TOLERANCE if exact else errors.quantile(0.75) <= ROUNDED_TOLERANCE):
        raise ModelError(
            f"this {model.config.model_type} model is not supported: "
            "its output changes when its input comes in pieces"
        )
