"""Plans the few large ranges in which a checkpoint's tensors are downloaded."""

import bisect
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from engines.formats import checkpoint
from engines.formats.checkpoint import TensorInfo
from engines.formats.files import Files
from engines.formats.gguf import header as gguf_header

CONNECTIONS = 4  # for one group
MAX_RANGE_BYTES = 256 << 20
MIN_SPLIT_BYTES = 32 << 20  # no range is cut smaller only to use more connections
MAX_PADDING_BYTES = 64  # between tensors that share a range

_LAYER = re.compile(r"(.*?\.)?\d+\.")  # as in `model.layers.7.` and `blk.7.`


@dataclass(frozen=True)
class TensorGroup:
    """The tensors of one file that are needed together: a layer's, or one that belongs to no layer."""

    file: str
    ranges: tuple[range, ...]  # in the file's order, one for each request
    is_layer: bool

    @property
    def size(self) -> int:
        return sum(map(len, self.ranges))


class TensorGroups:
    """Groups a checkpoint's tensors by their names alone, so it serves every engine and every quantization."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._index = functools.cache(self._read_index)

    def at(self, name: str, offset: int) -> TensorGroup | None:
        """Returns the group that holds that byte of the file."""
        index = self._index(name)
        after = bisect.bisect_right(index, offset, key=lambda item: item[0].start)
        if after == 0:
            return None
        span, group = index[after - 1]
        return group if offset in span else None

    def _read_index(self, name: str) -> list[tuple[range, TensorGroup]]:
        by_prefix = defaultdict[str, list[TensorInfo]](list)
        for tensor, entry in self._entries(name).items():
            if entry.file == name and entry.length:
                layer = _LAYER.match(tensor)
                by_prefix[layer[0] if layer else tensor].append(entry)
        groups = [
            TensorGroup(name, _ranges(entries), is_layer=_LAYER.match(prefix) is not None)
            for prefix, entries in by_prefix.items()
        ]
        index = [(span, group) for group in groups for span in group.ranges]
        return sorted(index, key=lambda item: item[0].start)

    def _entries(self, name: str) -> Mapping[str, TensorInfo]:
        if name.endswith(".gguf"):
            return self._gguf_entries
        if name.endswith(".safetensors"):
            read = functools.partial(self._files.read, name, keep=True)
            return checkpoint.read_header(name, self._files.sizes[name], read)[0]
        return {}

    @functools.cached_property
    def _gguf_entries(self) -> Mapping[str, TensorInfo]:
        return gguf_header.read_header(self._files).tensors


def _ranges(entries: Iterable[TensorInfo]) -> tuple[range, ...]:
    """Joins neighbours, and cuts each run of them into equal ranges."""
    runs: list[range] = []
    for entry in sorted(entries, key=lambda entry: entry.offset):
        end = entry.offset + entry.length
        if runs and entry.offset <= runs[-1].stop + MAX_PADDING_BYTES:
            runs[-1] = range(runs[-1].start, max(end, runs[-1].stop))
        else:
            runs.append(range(entry.offset, end))
    ranges = []
    for run in runs:
        fewest = -(-len(run) // MAX_RANGE_BYTES)
        count = max(fewest, min(CONNECTIONS, len(run) // MIN_SPLIT_BYTES))
        cuts = [run.start + len(run) * index // count for index in range(count + 1)]
        ranges += [range(start, end) for start, end in itertools.pairwise(cuts)]
    return tuple(ranges)
