"""What the layers of a shard share while they run one batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from engines.adapters.lora_set import LoraSet, Target
from engines.backends.ops import Linear, Ops, Value
from engines.batch import Batch
from engines.native.group import Group

T = TypeVar("T")


class ForwardPass:
    def __init__(self, ops: Ops[Value], batch: Batch, adapters: LoraSet) -> None:
        self.ops = ops
        self.batch = batch
        self.lora = adapters.for_rows([(span.mix, span.count) for span in batch.spans], ops)
        self.layer_inputs: Value | None = None  # see layer_inputs.py
        self.group: Group | None = None  # if the shard is one member's share
        self._adapters = adapters
        self._prepared: dict[object, Any] = {}

    def once(self, prepare: Callable[[Ops[Value], Batch], T]) -> T:
        """Calls `prepare` for the first layer that asks, and gives the later ones the same result."""
        if prepare not in self._prepared:
            self._prepared[prepare] = prepare(self.ops, self.batch)
        prepared: T = self._prepared[prepare]
        return prepared

    def move_to(self, ops: Ops[Value], h: Value, exact: bool) -> Value:
        """Goes on with those operations, and returns `h` as their value. Two backends meet in host memory."""
        if ops is self.ops:
            return h
        carried = [h] if self.layer_inputs is None else [h, self.layer_inputs]
        on_host = [self.ops.download(value) for value in carried]
        self.ops = ops
        self.lora = self._adapters.for_rows([(span.mix, span.count) for span in self.batch.spans], ops)
        self._prepared.clear()
        if self.layer_inputs is not None:
            self.layer_inputs = ops.upload(on_host[1], exact)
        return ops.upload(on_host[0], exact)

    def keep_logit_rows(self) -> list[int] | None:
        """Goes on with only the logit rows, and returns their indices. None if they are all the rows."""
        spans = self.batch.spans
        if all(span.logit_rows == span.count for span in spans):
            return None
        kept = self.batch.logit_row_indices()
        self.batch = self.batch.of_logit_rows()
        self.lora = self._adapters.for_rows([(span.mix, span.logit_rows) for span in spans], self.ops)
        self._prepared.clear()
        if kept and self.layer_inputs is not None:
            self.layer_inputs = self.ops.take_rows(self.layer_inputs, kept)
        return kept


@dataclass(frozen=True, slots=True)
class Projection:
    """A linear layer, to which each row's LoRA adapters are added."""

    linear: Linear[Value]
    target: Target

    def __call__(self, x: Value, forward: ForwardPass, add: Value | None = None) -> Value:
        y = self.linear(x, add)
        return forward.lora.apply(self.target, x, y) if forward.lora else y
