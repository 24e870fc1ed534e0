"""Runs a range of a causal model's layers.

Every stage calls the whole model's `forward`, which makes the masks and rotations in its family's own
way. The layers before the range answer with the hidden states that came in, and the range's last layer
ends the call. So nothing that precedes layer 0, such as a position or a multiplier, is applied twice.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import CacheLayerMixin

from engines.hf.architecture import Architecture
from engines.hf.runners import CausalRunner
from engines.hf.slots import SlotState


class _RangeDone(Exception):
    """Carries the output of the range's last layer out of the model's `forward`."""


class _Relay:
    """Decides what each layer does when the model calls it."""

    def __init__(self, layers: range) -> None:
        self._layers = layers
        self.hidden: Tensor | None = None
        self.skip_all = False

    def forward_of(self, index: int, layer: nn.Module, extras: int | None) -> Callable[..., Any]:
        own = weakref.WeakMethod(layer.forward)  # a cycle would keep the weights after the shard is dropped

        def forward(*args: Any, **kwargs: Any) -> Any:
            if self.skip_all or index < self._layers.start:
                return self.hidden if extras is None else (self.hidden, *[None] * extras)
            run: Any = own()
            output = run(*args, **kwargs)
            if index == self._layers.stop - 1:
                raise _RangeDone(output if extras is None else output[0])
            return output

        return forward


class SplitRunner(CausalRunner):
    """Runs some of the layers, from tokens on the head and from hidden states elsewhere, to hidden states."""

    def __init__(
        self,
        architecture: Architecture,
        model: Any,
        layers: range,
        extras: Sequence[int | None],
        kv_dtype: torch.dtype,
    ) -> None:
        super().__init__(architecture, model)
        self._layers = layers
        self._kv_dtype = kv_dtype
        self._relay = _Relay(layers)
        for index, name in enumerate(architecture.layer_names(model)):
            layer = model.get_submodule(name)
            layer.forward = self._relay.forward_of(index, layer, extras[index])

    def logits(self, outputs: Tensor) -> Tensor:
        """Skips every layer, which leaves the family's final norm, output matrix and scaling."""
        self._relay.hidden = outputs[:, None]
        self._relay.skip_all = True
        tokens = outputs.new_zeros(len(outputs), 1, dtype=torch.long)
        logits: Tensor = self._model(input_ids=tokens, use_cache=False, return_dict=True).logits
        return logits[:, 0]

    def _advance(self, state: SlotState, rows: Tensor, output_rows: int) -> Tensor:
        self._relay.hidden = rows[None]
        self._relay.skip_all = False
        tokens = rows[:, 0] if self._layers.start == 0 else rows.new_zeros(len(rows), dtype=torch.long)
        try:
            self._call(state, tokens, output_rows)
        except _RangeDone as done:
            self._settle(state.cache, rows.new_zeros(1, 1, len(rows), 1, dtype=self._kv_dtype))
            hidden: Tensor = done.args[0][0]
            return hidden
        raise RuntimeError(f"the model never called layer {self._layers.stop - 1}")

    def _settle(self, cache: Any, marks: Tensor) -> None:
        """Narrows this range's keys and values, and keeps the count of tokens in the layers that it skips."""
        kinds = set()
        for index, layer in enumerate(cache.layers):
            if not isinstance(layer, CacheLayerMixin):
                continue
            if index in self._layers and layer.keys is not None and layer.values is not None:
                # A window's keys are a view of all that the call saw. The next call widens them to f32.
                copy = layer.is_sliding  # type: ignore[attr-defined]
                layer.keys = layer.keys.to(self._kv_dtype, copy=copy)
                layer.values = layer.values.to(self._kv_dtype, copy=copy)
            elif index not in self._layers and type(layer) not in kinds:
                # Masks are sized by the first layer of each kind, so it counts tokens on every stage.
                layer.update(marks, marks)
            kinds.add(type(layer))
