"""Where in the checkpoint each of a model's tensors is, by transformers' own rules for names."""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from engines.conversion.source import checkpoint_source
from engines.conversion.views import mxfp4_source
from engines.errors import ModelError
from engines.formats.checkpoint import Checkpoint, expect
from engines.hf.architecture import Architecture, refusing

# Reads a tensor in the model's layout, so many indices of its outermost dimension at a time.
Reader = Callable[[int], Iterator[Tensor]]
Shape = tuple[int, ...]

WRAPPER_PREFIXES = {"model.language_model.": "model.", "model.text_model.": "model.", "language_model.": ""}


def find_readers(architecture: Architecture, model: Any, checkpoint: Checkpoint) -> dict[str, Reader]:
    """Returns a reader for each of the model's tensors that the checkpoint has. It checks shapes, and reads nothing."""
    tensors = model.state_dict()
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    transforms: list[Any] = get_model_conversion_mapping(model)
    renamings = [t for t in transforms if isinstance(t, WeightRenaming)]
    converters = [t for t in transforms if isinstance(t, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}

    readers: dict[str, Reader] = {}
    pieces: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for stored in sorted(checkpoint.entries, key=dot_natural_key):
        key = _unwrapped(stored) if architecture.wrapped else stored
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, tensors)
        if name not in shapes and key in shapes:
            name = key
            pattern = None
        packed = name.removesuffix("_blocks")
        if architecture.mxfp4 and packed != name and packed in shapes:
            readers[packed] = mxfp4_source(checkpoint, stored.removesuffix("_blocks"), shapes[packed]).read
        elif name in shapes and pattern is None:
            readers[name] = checkpoint_source(checkpoint, stored, shapes[name]).read
        elif name in shapes and pattern is not None:
            pieces[name][pattern].append(stored)

    for name, found in pieces.items():
        converter = by_pattern[next(iter(found))]
        if _stacks_experts(converter):
            columns = [found[pattern] for pattern in converter.source_patterns]
            readers[name] = _stacked(checkpoint, name, columns, shapes[name])
        else:
            readers |= _converted(checkpoint, model, converter, name, found, shapes)
    return readers


def _unwrapped(name: str) -> str:
    for prefix, replacement in WRAPPER_PREFIXES.items():
        if name.startswith(prefix):
            return replacement + name.removeprefix(prefix)
    return name


def _whole(checkpoint: Checkpoint, name: str) -> Tensor:
    shape = checkpoint.entries[name].shape
    return checkpoint.rows(name, 0, shape[0] if shape else 1).view(shape)


def _stacks_experts(converter: Any) -> bool:
    steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
    return steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])


def _stacked(checkpoint: Checkpoint, name: str, columns: list[list[str]], shape: Shape) -> Reader:
    """Stacks the experts, joining each one's projections by row. A column names one projection of them all."""
    if any(len(column) != shape[0] for column in columns):
        raise ModelError(f"the checkpoint doesn't have all {shape[0]} experts of {name}")
    experts = list(zip(*columns, strict=True))
    for expert in experts:
        for stored in expert:
            expect(checkpoint, stored, (shape[1] // len(columns), *shape[2:]))

    def read(step: int) -> Iterator[Tensor]:
        for at in range(0, len(experts), step):
            some = experts[at : at + step]
            yield torch.stack([torch.cat([_whole(checkpoint, stored) for stored in each]) for each in some])

    return read


def _converted(
    checkpoint: Checkpoint,
    model: Any,
    converter: Any,
    name: str,
    found: Mapping[str, list[str]],
    shapes: Mapping[str, Shape],
) -> dict[str, Reader]:
    """Runs any other of transformers' conversions. It may make several tensors, and needs its inputs whole."""

    def run(fetch: Callable[[str], Tensor]) -> dict[str, Tensor]:
        fresh = copy.deepcopy(converter)
        for pattern, names in found.items():
            for stored in names:
                fresh.add_tensor(name, stored, pattern, functools.partial(fetch, stored))
        with refusing(f"make {name} from the checkpoint"):
            made = fresh.convert(name, model=model, config=model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}

    def blank(stored: str) -> Tensor:
        return torch.empty(expect(checkpoint, stored, checkpoint.entries[stored].shape).shape, device="meta")

    def read(target: str, step: int) -> Iterator[Tensor]:
        yield from run(lambda stored: _whole(checkpoint, stored).float())[target].split(step)

    made = {target: tuple(tensor.shape) for target, tensor in run(blank).items() if target in shapes}
    for target, shape in made.items():
        if shape != shapes[target]:
            raise ModelError(
                f"{target} has shape {list(shape)}, but the model's settings imply {list(shapes[target])}"
            )
    return {target: functools.partial(read, target) for target in made}
