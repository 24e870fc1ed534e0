"""Each running sequence's state, by slot."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from engines.batch import Span

SLOTS = 8  # sequences run one after another, so more would add recurrent state and no speed
NO_SLOT = -1


@dataclass
class SlotState:
    cache: Any = None  # transformers' own: KV and recurrent state
    position: int = 0  # of the next token
    encoded: Tensor | None = None  # an encoder's output


class Slots:
    """Holds the states of a shard's sequences.

    No message ends a sequence. It has ended once another slot's span lists one of its pages.
    """

    def __init__(self, slots: int, pages: int) -> None:
        self._slots = slots
        self._states: dict[int, SlotState] = {}
        self._owners = np.full(pages, NO_SLOT)

    def take(self, span: Span) -> SlotState:
        """Removes the span's state until it is put back, so that a span which fails leaves none half changed."""
        if not 0 <= span.slot < self._slots:
            raise ValueError(f"a span names slot {span.slot}, outside the pool of {self._slots}")
        ended = set(self._owners[span.pages].tolist()) - {NO_SLOT, span.slot}
        if span.position == 0:
            ended.add(span.slot)
        for slot in ended:
            self._states.pop(slot, None)
            self._owners[self._owners == slot] = NO_SLOT
        self._owners[span.pages] = span.slot
        state = self._states.pop(span.slot, SlotState())
        if state.position != span.position:
            raise ValueError(f"slot {span.slot} is at position {state.position}, not {span.position}")
        return state

    def put(self, span: Span, state: SlotState) -> None:
        self._states[span.slot] = state
