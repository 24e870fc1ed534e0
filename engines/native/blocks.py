"""What a layer's two blocks, a mixer and an MLP, have to provide.

Each kind of block comes as a spec, which config.json gives and which knows its cost and tensors, and as the
loaded block, which holds its weights and does the arithmetic.
"""

from dataclasses import dataclass
from typing import Protocol

from engines.adapters.sites import LayerSites
from engines.backends.ops import Ops, Value
from engines.batch import Batch
from engines.kv_pools import KvPools, StateKind
from engines.native.forward_pass import ForwardPass
from engines.native.loader import PartLoader, PartWeights
from engines.native.parts import Parts
from engines.offload.sizes import ExpertBytes


@dataclass(frozen=True)
class MixerCost:
    """The bytes that a mixer takes beside its weights."""

    page: int  # for each page of the KV pool
    state: int  # however many pages there are
    scratch: int  # while it runs, beside its activations
    q8_page: int = 0  # in place of `page`, with KV in q8


class Block(Protocol):
    def __call__(self, x: Value, forward: ForwardPass, add: Value | None = None, /) -> Value:
        """Returns block(x) + add. A backend can often add the residual for nothing."""


class Mixer(Protocol):
    """The block that mixes a sequence's positions."""

    def __call__(self, x: Value, state: Value, forward: ForwardPass, /) -> Value:
        """Updates the state with these rows, and returns them mixed but not yet projected."""

    @property
    def output(self) -> Block:
        """Projects mixed rows back to the model's width. The last layer needs it only for the logit rows."""


class MixerSpec(Protocol):
    @property
    def state_kind(self) -> StateKind: ...

    @property
    def activations(self) -> int:
        """How many values it holds for each row while it runs."""

    @property
    def window(self) -> int:
        """How many positions a windowed mixer reads, or else 0."""

    @property
    def recompute_after(self) -> int:
        """The length beyond which all of a sequence's state changes, or 0 if it never does."""

    def cost(self, context: int, exact: bool, backend: str) -> MixerCost: ...

    def lora_sites(self) -> LayerSites: ...

    def new_state(self, ops: Ops[Value], pools: KvPools, exact: bool) -> Value | None:
        """Returns None if it reads another layer's."""

    def weights(self, layer: Parts) -> PartWeights: ...

    def load(self, loader: PartLoader) -> Mixer: ...

    def prepare(self, ops: Ops[Value], batch: Batch) -> object:
        """Makes all that the mixer needs of a batch. It reads the batch nowhere else, since a replay skips it."""


class MlpSpec(Protocol):
    """An MLP works on each row alone, and keeps no state."""

    @property
    def activations(self) -> int:
        """How many values it holds for each row while it runs."""

    def expert_bytes(self, weights: PartWeights, backend: str) -> ExpertBytes:
        """Says which of its layer's weights are experts, of which a token reads only some."""

    def lora_sites(self) -> LayerSites: ...

    def weights(self, layer: Parts) -> PartWeights: ...

    def load(self, loader: PartLoader) -> Block: ...
