"""What the planner and the scheduler must allow for in a model."""

from dataclasses import dataclass
from enum import IntEnum

from engines.kv_pools import StateKind

MAX_SLOTS = 64


class Bidirectional(IntEnum):
    """The layers in which an image's rows see each other in both directions."""

    NONE = 0
    WINDOWED = 1
    ALL = 2


@dataclass(frozen=True)
class Capabilities:
    # Without pages, state is kept by slot: there is no prefix cache, and position 0 resets a slot.
    # The head still gives each sequence pages, which then only count its memory.
    paged: bool = True
    window: int = 0  # the most positions that a windowed layer reads; 0 if there is no such layer
    # With pages, what each layer keeps. None in a layer that reads another's.
    states: tuple[StateKind | None, ...] = ()
    slots: int = MAX_SLOTS  # sequences that can run at once
    unsplittable: str = ""  # why the layers must be on one device
    cuts: tuple[int, ...] = ()  # the layers with which a stage may start in spite of that
    # An encoder-decoder: a sequence's first span holds all of its prompt, which the answer doesn't continue.
    whole_prompt: bool = False
    # LongRoPE: all of a sequence's KV changes when it grows longer than this. 0 for never.
    recompute_after: int = 0
    # A sentence model: it takes its prompt whole, and `logits` gives each sequence's embedding.
    embeds: bool = False
    lora: bool = False  # its shards can apply LoRA adapters
    # A node of protocol 1 would run this model on another engine, so the two must never share a ring.
    replaces_transformers: bool = False

    @property
    def recurrent(self) -> bool:
        return StateKind.RECURRENT in self.states
