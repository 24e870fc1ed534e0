"""Loads a member's share of a part, as functions that a block uses as it would the whole."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from engines.backends.ops import ExpertVectors, Floats, Linear, Mixture, Value
from engines.interface import layer_index
from engines.native.cuts import EXPERT_STACKS, Cut, PartCuts, indices, pieces_of
from engines.native.forward_pass import ForwardPass, Projection
from engines.native.group import CoreValue, take_columns
from engines.native.loader import Experts, PartLoader, PartWeights


@dataclass(frozen=True, slots=True)
class CutProjection(Projection):
    """Computes the member's outputs, between the gathers that its cut asks for."""

    cut: Cut

    def __call__(self, x: Value, forward: ForwardPass, add: Value | None = None) -> Value:
        group = forward.group
        assert group
        if self.cut.input_widths:
            x = group.gather_columns(x, self.cut.input_widths)
        if add is not None:
            (own,) = self.cut.runs
            add = take_columns(add, own)
        y = Projection.__call__(self, x, forward, add)
        return group.gather_columns(y, self.cut.output_widths) if self.cut.output_widths else y


@dataclass(frozen=True, kw_only=True)
class CutExperts:
    """Every member routes, runs the chosen experts that it holds, and then mixes all members' outputs."""

    mixture: Mixture
    vectors: ExpertVectors
    width: int
    ranges: Sequence[range]  # every member's experts
    rank: int
    own: Callable[[Value, Value], Value] | None  # gives each row the output of its highest logit's expert

    def __call__(self, x: Value, logits: Value, forward: ForwardPass) -> Value:
        ops = forward.ops
        assert forward.group
        choices, weights = ops.route(self.mixture, logits, self.vectors)
        experts = choices.ravel()
        places = [np.flatnonzero((experts >= run.start) & (experts < run.stop)) for run in self.ranges]
        own_places = places[self.rank]
        outputs = None
        if self.own and len(own_places):
            held = self.ranges[self.rank]
            one_hot: CoreValue = np.zeros((len(own_places), len(held)), np.float32)
            one_hot[np.arange(len(own_places)), experts[own_places] - held.start] = 1
            inputs = ops.take_rows(x, (own_places // self.mixture.chosen).tolist())
            outputs = self.own(inputs, one_hot)
        by_member = forward.group.gather_rows(outputs, [len(each) for each in places], self.width)
        return ops.mix(ops.take_rows(by_member, np.argsort(np.concatenate(places)).tolist()), weights)


@dataclass(frozen=True, kw_only=True)
class ShareLoader(PartLoader):
    """`weights` and `part` have only the panels and experts that the member holds."""

    whole: PartWeights
    cuts: PartCuts
    rank: int

    def floats(self, name: str) -> Floats:
        values = super().floats(name)
        own = self.cuts.vectors.get(name)
        return values if own is None else values[own.start : own.stop]

    def linear(self, name: str) -> Linear[Value]:
        cut = self.cuts.linears.get(name)
        if cut is None:
            return super().linear(name)
        ops = self.ops
        held_rows = self.cuts.held_rows(self.whole)
        spans = pieces_of(name, self.whole)
        held = np.concatenate([span.start + indices(held_rows[key]) for key, span in spans.items()])
        pieces = [ops.linear(self.matrix(key)) for key in spans if held_rows[key]]
        outputs = cut.outputs
        # A panel may also hold some outputs of the neighbours'.
        trim = ops.columns(np.searchsorted(held, outputs)) if len(held) > len(outputs) else None
        bias = ops.bias(self.floats(f"{name}_bias")[outputs]) if f"{name}_bias" in self.weights else None
        if len(spans) == 1 and not trim and not bias:
            return pieces[0]

        def linear(x: Value, add: Value | None = None) -> Value:
            y = ops.concat_columns([piece(x) for piece in pieces])
            if trim:
                y = trim(y)
            if bias:
                y = bias(y)
            return y if add is None else ops.add(y, add)

        return linear

    def projection(self, name: str) -> Projection:
        cut = self.cuts.linears[name]
        target = (layer_index(self.name), name)
        return CutProjection(self.linear(name), target, cut)

    def experts(self, mixture: Mixture, router: Callable[[Value], Value], vectors: ExpertVectors) -> Experts:
        held = self.cuts.experts[self.rank]
        own = None
        if held:
            # One chosen expert's normalized weight is exactly 1, so this mixture gives that expert's own bits.
            single = replace(
                mixture, experts=len(held), chosen=1, normalize=True, sigmoid=False, groups=1, chosen_groups=1
            )
            biases = ExpertVectors(
                gate_up_bias=_rows(vectors.gate_up_bias, held), down_bias=_rows(vectors.down_bias, held)
            )
            gate_up, down = map(self.matrix, EXPERT_STACKS)
            own = self.ops.experts(single, gate_up, down, biases)
        width = self.whole[EXPERT_STACKS[0]].inputs
        return CutExperts(
            mixture=mixture, vectors=vectors, width=width, ranges=self.cuts.experts, rank=self.rank, own=own
        )


def _rows(values: Floats | None, rows: range) -> Floats | None:
    return None if values is None else values[rows.start : rows.stop]
