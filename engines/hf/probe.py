"""Learns what a model's settings don't say, by running it on a few tokens."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from engines.errors import ModelError
from engines.hf.runners import Runner
from engines.hf.slots import SlotState

F32_BYTES = 4
CHECK_PIECES = (5, 1, 4, 1, 1)
# Of the logits' spread. Rounding activations to 8 or 16 bits magnifies differences in the last bit.
EXACT_TOLERANCE = 1e-3
ROUNDED_TOLERANCE = 0.1


@dataclass(frozen=True)
class StateSize:
    """What one layer keeps for one sequence."""

    token_values: int  # the numbers that each token adds to its keys and values
    fixed_bytes: int  # recurrences and convolutions


@dataclass(frozen=True)
class Measures:
    width: int
    vocab_size: int
    # For each layer, how many values it returns after its hidden states, or None if not in a tuple.
    extras: list[int | None]
    states: list[StateSize]  # by layer


@torch.no_grad()
def measure(runner: Runner, model: Any, layers: Sequence[str]) -> Measures:
    """Runs two tokens and then three, and compares what they leave. The model's weights may all be zero."""
    outputs: dict[Any, Any] = {}
    modules = [model.get_submodule(name) for name in layers]
    attributes = _tensor_attributes(modules)
    for module in modules:
        module.register_forward_hook(lambda layer, _, output: outputs.update({layer: output}))

    def run(count: int) -> tuple[list[int], int]:
        state = SlotState()
        logits = runner.run(state, torch.zeros(count, 1, dtype=torch.long), 1, count)
        return _state_bytes(state, len(layers)), logits.shape[1]

    short, _ = run(2)
    long, vocab_size = run(3)
    # RecurrentGemma keeps its recurrence in its modules, where all sequences would share it.
    if _tensor_attributes(modules) != attributes:
        family = model.config.model_type
        raise ModelError(f"{family} models are not supported: their state is not in transformers' cache")
    states = []
    for two_tokens, three_tokens in zip(short, long, strict=True):
        token_bytes = three_tokens - two_tokens
        fixed_bytes = max(0, two_tokens - 2 * token_bytes)
        states.append(StateSize(token_values=token_bytes // F32_BYTES, fixed_bytes=fixed_bytes))
    returned = [outputs.get(module) for module in modules]
    extras = [len(output) - 1 if isinstance(output, tuple | list) else None for output in returned]
    return Measures(
        width=next(_tensors(returned)).shape[-1],
        vocab_size=vocab_size,
        extras=extras,
        states=states,
    )


def _tensor_attributes(layers: Sequence[nn.Module]) -> int:
    modules = (module for layer in layers for module in layer.modules())
    return sum(isinstance(value, Tensor) for module in modules for value in vars(module).values())


def _state_bytes(state: SlotState, layers: int) -> list[int]:
    """Counts the bytes that each layer keeps, at f32. An encoder's output counts for its last layer."""
    sizes = [0] * layers
    caches = [state.cache]
    first = 0
    if state.encoded is not None:
        caches = [state.cache.self_attention_cache, state.cache.cross_attention_cache]
        first = layers - len(caches[0].layers)
        sizes[first - 1] = state.encoded.nbytes
    for cache in caches:
        for index, layer in enumerate(cache.layers, first):
            # A family that can't be split may number its cache in its own way. Only the sum matters there.
            sizes[min(index, layers - 1)] += sum(tensor.nbytes for tensor in _tensors(vars(layer)))
    return sizes


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(inner)


@torch.no_grad()
def check_state(runner: Runner, model: Any, vocab_size: int, device: torch.device, exact: bool) -> None:
    """Raises ModelError unless two sequences that take turns, in pieces, each get what one plain call gives."""
    length = sum(CHECK_PIECES)
    tokens = torch.randint(vocab_size, (2, length, 1), generator=torch.Generator().manual_seed(0)).to(device)
    states = [SlotState(), SlotState()]
    turns = [
        torch.stack(
            [runner.run(state, rows, len(rows), length) for state, rows in zip(states, both, strict=True)]
        )
        for both in tokens.split(list(CHECK_PIECES), dim=1)
    ]
    plain = torch.cat([model(input_ids=rows.T, use_cache=False, return_dict=True).logits for rows in tokens])
    errors = (torch.cat(turns, dim=1) - plain).std(dim=2) / plain.std(dim=2).clamp(min=1e-9)
    # Rounding can send a token to another expert, so a few rows may be far off.
    close = errors.max() <= EXACT_TOLERANCE if exact else errors.quantile(0.75) <= ROUNDED_TOLERANCE
    if not close:
        raise ModelError(
            f"this {model.config.model_type} model is not supported: "
            "its output changes when its input comes in pieces"
        )
