"""What the cluster asks of an engine. Its law: any contiguous split gives the whole model's output."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from engines.adapters.lora_set import LoraSet
from engines.adapters.peft import Shape
from engines.backends.fallback import Fallback
from engines.backends.interface import Backend
from engines.backends.layout import Layout
from engines.batch import Batch
from engines.buffers import HiddenStates
from engines.capabilities import Capabilities
from engines.formats.paging import drop
from engines.formats.pieces import Pieces
from engines.groups import Exchange
from engines.kv_pools import KvPools
from engines.offload.cache import ExpertCache
from engines.precision import Precision, StoragePrecision

# Weights are converted, stored and loaded in parts: one for each layer, and one for the head.
Part = dict[str, Tensor]
HEAD_PART = "head"
LAID_OUT = ":laid-out"  # follows a matrix's name in a part, for the same weights in the backend's `Layout`
LOGIT_ROWS = 64  # the most that a caller asks logits for at once. `Footprint.working` counts on it.


class MappedPart(Part):
    """A part whose tensors are views of a mapped file, so that their pages can be dropped and read again."""

    def shed(self) -> None:
        """Takes all of it out of memory, until it is read."""
        for tensor in self.values():
            drop(tensor)


def layer_part(index: int) -> str:
    return f"layer-{index}"


def layer_index(part: str) -> int:
    """The inverse of `layer_part`."""
    return int(part.removeprefix("layer-"))


def shard_parts(layers: range) -> list[str]:
    """Names the parts that a shard of those layers needs. The head goes with layer 0."""
    head = [HEAD_PART] if layers.start == 0 else []
    return head + [layer_part(index) for index in layers]


@dataclass(frozen=True)
class LayerFootprint:
    """The bytes that one layer takes on a device."""

    weights: int
    page: int  # for each page of the KV pool; 0 in a layer that keeps no KV
    state: int  # what it keeps however long the context is: recurrent states
    read: int  # the weights that one token reads, which set its speed: of a mixture, only the routed experts
    experts: int  # the weights that can stay on disk
    window: int = 0  # the positions that it reads, if its pages can come from windowed layers' own pool
    q8_page: int = 0  # in place of `page` with KV in q8, which only a `paged` engine has


@dataclass(frozen=True)
class Footprint:
    """The bytes that a model takes on a device."""

    layers: tuple[LayerFootprint, ...]
    head: int
    head_read: int  # what one token reads of the head, which leaves out the embedding table
    working: int  # a shard's activations and scratch space
    least_cache: int  # what a shard needs for the experts in use, when the others stay on disk
    context_working: int = (
        0  # the part of `working` that the longest context takes, and a shorter its share of
    )


class Shard(Protocol):
    """Consecutive layers and their state. It is used only on its device's thread."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def adapters(self) -> LoraSet | None:
        """The LoRA adapters that it can apply, or None if its engine has no `lora` capability."""

    def forward(self, inputs: Sequence[int] | HiddenStates, batch: Batch) -> HiddenStates:
        """Runs the layers. The shard with layer 0 takes tokens, and the others take hidden states.

        It returns every row or, from the model's last layer, only the logit rows.
        """

    def logits(self, hidden: HiddenStates) -> NDArray[np.float32]:
        """Returns [rows, vocabulary]. Only the shard with layer 0 can."""


@runtime_checkable
class MemberShard(Shard, Protocol):
    """One member's share of a shard. All members make the same calls to `forward` and `logits` together.

    `forward` takes hidden states on every member. Only the leader's logits are whole.
    """

    def joined(self, exchange: Exchange) -> "MemberShard":
        """Returns the shard that works with the other members. No other can run."""

    def embed(self, tokens: Sequence[int], batch: Batch) -> HiddenStates:
        """Returns the first layer's input. Only the leader can, and it does so alone."""


class Engine(Protocol):
    """One model: its architecture and its checkpoint. It holds no weights.

    Making one reads a few rows at most, and raises ModelError unless every tensor is there, in its shape.
    `load_part`, `new_state` and `shard` run on the device's thread. The node keeps their results, and may
    put a part or a state in a later shard with other neighbours.
    """

    @property
    def capabilities(self) -> Capabilities: ...

    @property
    def name(self) -> str: ...

    @property
    def layers(self) -> int: ...

    @property
    def max_context(self) -> int: ...

    @property
    def vocab_size(self) -> int: ...

    @property
    def own_precision(self) -> Precision:
        """The precision nearest to the checkpoint's."""

    def footprint(self, precision: StoragePrecision, rows: int, backend: str) -> Footprint:
        """Sizes the model for batches of up to `rows`, on the backend of that name."""

    def stored_name(self, part: str) -> str:
        """Names the part's file. A part whose contents change gets a new name, so no older file passes for it."""

    def convert(self, part: str, precision: StoragePrecision) -> Mapping[str, Tensor | Pieces]:
        """Reads that part's tensors, and no others. The result is the same on every machine.

        A part may be larger than memory, so `Pieces` are read only as they are asked for.
        """

    def lora_bytes(self, layer: int, shapes: Mapping[str, Shape]) -> int:
        """Returns the memory that an adapter's modules take in that layer.

        It raises ModelError if they don't fit the model, or if the engine has no `lora` capability.
        """

    def fallbacks(self, precision: StoragePrecision, backend: Backend) -> Mapping[str, Fallback]:
        """Lists the parts that the backend can't run, each with the backend that does.

        The next three are still given the device's own backend. Such a layer's state is the other's.
        """

    def lay_out(
        self,
        name: str,
        part: Part,
        precision: StoragePrecision,
        layout: Layout,
        *,
        offloaded: bool,
        rereads: bool,
    ) -> Mapping[str, Pieces]:
        """Gives the part's matrices that `Ops` put on the device, in a backend's layout, for `load_part` to find.

        `offloaded` experts are left out. With `rereads`, it may read the checkpoint again where that is quicker.
        """

    def load_part(
        self,
        name: str,
        part: Part,
        precision: StoragePrecision,
        backend: Backend,
        expert_cache: ExpertCache | None = None,
    ) -> object:
        """Puts one layer's or the head's weights on the device. This is the slow step.

        With an `expert_cache`, the experts stay where `part` has them and come to the device through the
        cache. The result is then only ever used with that cache and the same range of layers.
        """

    def new_state(self, layer: int, precision: StoragePrecision, pools: KvPools, backend: Backend) -> object:
        """Allocates that layer's KV pages or other state.

        It returns None if the shard keeps it by slot, or if the layer reads another's.
        """

    def shard(
        self,
        layers: range,
        parts: Mapping[str, object],
        states: Mapping[int, object],
        precision: StoragePrecision,
        pages: int,
        backend: Backend,
        expert_cache: ExpertCache | None = None,
    ) -> Shard:
        """Joins results of `load_part` and `new_state` into a shard. It is quick, and copies no weights."""


class MemberEngine(Engine, Protocol):
    """An engine whose parts and states are one member's share, and whose shards are `MemberShard`s."""

    def cut(self, name: str, part: Part, precision: StoragePrecision) -> Part:
        """Copies the share out of the whole model's part. `convert` gives the same bytes."""


class TensorEngine:
    """The base of an `Engine` that computes with `TensorOps` on every backend."""

    def fallbacks(self, precision: StoragePrecision, backend: Backend) -> dict[str, Fallback]:
        """There are none, since `TensorOps` take every format."""
        return {}

    def lay_out(
        self,
        name: str,
        part: Part,
        precision: StoragePrecision,
        layout: Layout,
        *,
        offloaded: bool,
        rereads: bool,
    ) -> dict[str, Pieces]:
        """There are none, since `TensorOps` take the stored blocks."""
        return {}
