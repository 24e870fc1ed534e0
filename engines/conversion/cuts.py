"""Takes some of a weight's rows or experts, so that only those are read and converted."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from engines.conversion.source import WeightSource
from engines.conversion.weight import Weight


def with_rows(weight: Weight, runs: Sequence[range]) -> Weight:
    """Returns those rows of a plain matrix, joined."""
    sources = []
    for run in runs:
        first = 0
        for source in weight.groups[0]:
            count = source.shape[0]
            own = range(max(run.start - first, 0), min(run.stop - first, count))
            if own:
                sources.append(_sliced(source, own))
            first += count
    return replace(weight, groups=(tuple(sources),))


def with_experts(stack: Weight, experts: range) -> Weight:
    if stack.from_stack:
        return replace(stack, groups=((_sliced(stack.first, experts),),))
    return replace(stack, groups=stack.groups[experts.start : experts.stop])


def _sliced(source: WeightSource, own: range) -> WeightSource:
    shape = (len(own), *source.shape[1:])
    return WeightSource(source.name, shape, functools.partial(_read, source, own), source.file)


def _read(source: WeightSource, own: range, step: int) -> Iterator[Tensor]:
    if source.read_range:
        for start in own[::step]:
            yield source.read_range(start, min(start + step, own.stop))
        return
    first = 0  # a rearranged tensor can be read only from its start
    for rows in source.read(step):
        if first + len(rows) > own.start:
            yield rows[max(own.start - first, 0) : own.stop - first]
        first += len(rows)
        if first >= own.stop:
            return
