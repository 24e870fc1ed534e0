"""Which outputs of each matrix a member of a group computes, and where the members' values are gathered.

No sum is split: a member computes whole outputs from whole inputs, so each has the bits of one node's.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from engines.formats.matrix import PANEL
from engines.groups import Share
from engines.native.attention import AttentionSpec
from engines.native.blocks import MixerSpec, MlpSpec
from engines.native.layer import LayerSpec
from engines.native.loader import PartWeights
from engines.native.mixture import MixtureSpec
from engines.native.mlp import GatedMlpSpec
from engines.native.parallel_mlp import ParallelMlpSpec

EXPERT_STACKS = ("gate_up.0", "down.0")


@dataclass(frozen=True)
class Cut:
    """A member's outputs of one linear layer."""

    runs: tuple[range, ...]  # in ascending order
    units: int  # the heads or panels that were dealt out
    input_widths: tuple[int, ...] = ()  # every member's, if its input must first be gathered
    output_widths: tuple[int, ...] = ()  # every member's, if its output is then gathered

    @property
    def outputs(self) -> NDArray[np.integer]:
        return indices(self.runs)


@dataclass(frozen=True)
class PartCuts:
    """A member's share of one part. Whatever isn't named here, it holds whole."""

    linears: dict[str, Cut]
    experts: tuple[range, ...] = ()  # every member's
    vectors: dict[str, range] = field(default_factory=dict)  # the items that it uses of each

    def held_rows(self, weights: PartWeights) -> dict[str, list[range]]:
        """Lists the whole panels that hold its outputs, as rows of each stored piece of a matrix that is cut."""
        held = {}
        for name, cut in self.linears.items():
            for key, piece in pieces_of(name, weights).items():
                held[key] = _whole_panels(cut.runs, piece)
        return held


def indices(runs: Sequence[range]) -> NDArray[np.integer]:
    return np.concatenate([np.arange(0), *(np.arange(run.start, run.stop) for run in runs)])


def pieces_of(name: str, weights: PartWeights) -> dict[str, range]:
    """Returns the outputs that each stored piece of a linear layer gives."""
    pieces = {}
    first = 0
    for key, weight in weights.items():
        if key.startswith(f"{name}."):
            pieces[key] = range(first, first + weight.outputs)
            first += weight.outputs
    return pieces


def layer_cuts(layer: LayerSpec, share: Share) -> PartCuts:
    linears = _mixer_cuts(layer.mixer, share)
    dense, mixture = mlp_blocks(layer.mlp)
    if dense:
        linears |= _mlp_cuts(dense, share)
    vectors = {}
    if isinstance(layer.mixer, AttentionSpec):
        heads = layer.mixer.heads
        vectors["sinks"] = _scaled(share.ranges(heads.kv)[share.rank], heads.queries // heads.kv)
    experts = tuple(share.ranges(mixture.mixture.experts)) if mixture else ()
    return PartCuts(linears, experts, vectors)


def gathered_cut(outputs: int, share: Share, input_widths: tuple[int, ...] = ()) -> Cut:
    """Cuts a linear layer whose outputs all members need."""
    ranges = _by_panels(outputs, share)
    return Cut((ranges[share.rank],), _panels(outputs), input_widths, tuple(map(len, ranges)))


def mlp_blocks(mlp: MlpSpec) -> tuple[GatedMlpSpec | None, MixtureSpec | None]:
    """Returns the MLP that every row goes through, and the routed experts."""
    if isinstance(mlp, ParallelMlpSpec):
        return mlp.dense, mlp.routed
    if isinstance(mlp, MixtureSpec):
        return mlp.shared, mlp
    assert isinstance(mlp, GatedMlpSpec)
    return mlp, None


@functools.lru_cache(maxsize=64)  # layers that attend alike must still share one spec
def own_attention(spec: AttentionSpec, share: Share) -> AttentionSpec | None:
    """Returns attention over the member's KV heads and their queries, or None if it has none."""
    heads = spec.heads
    count = len(share.ranges(heads.kv)[share.rank])
    if not count:
        return None
    return replace(spec, heads=replace(heads, queries=count * heads.queries // heads.kv, kv=count))


def _mixer_cuts(mixer: MixerSpec, share: Share) -> dict[str, Cut]:
    if isinstance(mixer, AttentionSpec):
        return _attention_cuts(mixer, share)
    # Every member runs any other mixer and keeps all of its state. Only its projections are cut.
    return {site.projection: gathered_cut(site.width, share) for site in mixer.lora_sites().values()}


def _attention_cuts(spec: AttentionSpec, share: Share) -> dict[str, Cut]:
    heads = spec.heads
    ranges = share.ranges(heads.kv)
    own = ranges[share.rank]
    mixed_each = heads.queries // heads.kv * heads.dim  # for one KV head
    queries_each = 2 * mixed_each if spec.gated else mixed_each
    keys_at = heads.kv * queries_each
    values_at = keys_at + heads.kv * heads.dim
    runs = (_scaled(own, queries_each), _scaled(own, heads.dim, keys_at), _scaled(own, heads.dim, values_at))
    mixed_widths = tuple(len(each) * mixed_each for each in ranges)
    return {"qkv": Cut(runs, heads.kv), "attention_out": gathered_cut(spec.width, share, mixed_widths)}


def _mlp_cuts(spec: GatedMlpSpec, share: Share) -> dict[str, Cut]:
    ranges = _by_panels(spec.mlp_width, share)
    gates = ranges[share.rank]
    ups = _scaled(gates, 1, spec.mlp_width)
    return {
        f"{spec.prefix}gate_up": Cut((gates, ups), _panels(spec.mlp_width)),
        f"{spec.prefix}down": gathered_cut(spec.width, share, tuple(map(len, ranges))),
    }


def _panels(outputs: int) -> int:
    return -(-outputs // PANEL)


def _by_panels(outputs: int, share: Share) -> list[range]:
    """Divides outputs between panels, unless there are too few of those to go round."""
    if _panels(outputs) < len(share.sizes):
        return share.ranges(outputs)
    return [
        range(PANEL * run.start, min(PANEL * run.stop, outputs)) for run in share.ranges(_panels(outputs))
    ]


def _scaled(run: range, factor: int, offset: int = 0) -> range:
    return range(offset + factor * run.start, offset + factor * run.stop)


def _whole_panels(runs: Sequence[range], piece: range) -> list[range]:
    """Returns the rows of the piece's panels that the runs touch, counted from the piece's start."""
    held: list[range] = []
    for run in runs:
        start = max(run.start, piece.start) - piece.start
        stop = min(run.stop, piece.stop) - piece.start
        if start >= stop:
            continue
        start -= start % PANEL
        if held and start <= held[-1].stop:
            start = held.pop().start
        held.append(range(start, min(PANEL * _panels(stop), len(piece))))
    return held
