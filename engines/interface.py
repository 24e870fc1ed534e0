"""What the cluster asks of an engine. Its law: any contiguous split gives the whole model's output."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from torch import Tensor

from engines.backends.ops import Ops
from engines.batch import Batch
from engines.capabilities import Capabilities
from engines.formats.pieces import Pieces
from engines.offload.cache import ExpertCache
from engines.offload.paging import drop
from engines.precision import Precision, StoragePrecision

# Weights are converted, stored and loaded in parts: one for each layer, and one for the head.
Part = dict[str, Tensor]
HEAD_PART = "head"
LOGIT_ROWS = 64  # the most that a caller asks logits for at once. `Footprint.working` counts on it.


class MappedPart(Part):
    """Its tensors are views of a mapped file, so their pages can be dropped and read again."""

    def shed(self) -> None:
        """Takes all of it out of memory, until it is read."""
        for tensor in self.values():
            drop(tensor)


def layer_part(index: int) -> str:
    return f"layer-{index}"


def shard_parts(layers: range) -> list[str]:
    return [HEAD_PART] * (layers.start == 0) + [layer_part(index) for index in layers]


@dataclass(frozen=True)
class Footprint:
    """Bytes that a model takes on a device."""

    layer: int  # the largest or, in a model that can't be split, the mean
    head: int
    page: int  # one page of KV for one layer
    working: int
    # What one token reads, which sets its speed: only the routed experts, and no embedding table.
    layer_read: int = 0  # the mean of the layers
    head_read: int = 0
    experts: int = 0  # the bytes that `layer` loses when the experts stay on disk
    least_cache: int = 0  # that a shard then needs for the experts in use


class Shard(Protocol):
    """Consecutive layers and their KV pages. The shard with layer 0 can also embed and give logits."""

    @property
    def vocab_size(self) -> int: ...

    def embed(self, tokens: Sequence[int]) -> Tensor: ...

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        """Every row's hidden state or, from the model's last layer, only the wanted rows'."""

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocabulary], as f32 on the CPU."""


class Engine(Protocol):
    """One model: its architecture and its checkpoint. It holds no weights.

    Making one reads none either, and raises ModelError unless every tensor is there, in its shape.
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

    def footprint(self, precision: StoragePrecision, rows: int, on_core: bool) -> Footprint:
        """For batches of up to `rows`, on the C core or else on torch's kernels."""

    def convert(self, part: str, precision: StoragePrecision) -> Part:
        """Reads that part's tensors, and no others. The result is the same on every machine."""

    def load(
        self,
        layers: range,
        read: Callable[[str], Part],
        precision: StoragePrecision,
        pages: int,
        ops: Ops,
        cache: ExpertCache | None = None,
    ) -> Shard:
        """With a `cache`, the experts stay where `read` left them, and come to the device through it."""


@runtime_checkable
class Streaming(Protocol):
    """An engine whose parts may be larger than memory."""

    def stream(self, part: str, precision: StoragePrecision) -> Mapping[str, Tensor | Pieces]:
        """Like `convert`, but the experts are read only as their pieces are asked for."""
