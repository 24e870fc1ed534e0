"""The decoder's side of replaying frames, which `engines/backends/replay.py` describes."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from engines.adapters.lora_set import LoraSet, LoraUpdates
from engines.adapters.sites import LayerSites
from engines.backends.ops import Ops, Value
from engines.backends.replay import Recordings
from engines.batch import Batch
from engines.native.forward_pass import ForwardPass
from engines.native.layer import DecoderLayer


def is_replayable(batch: Batch) -> bool:
    """Says whether every layer takes all the rows as they are, as in a decode step or the verifying of drafts."""
    if batch.images:
        return False
    return all(span.logit_rows == span.count and not span.bidirectional for span in batch.spans)


class Replay:
    """Serves a shard whose layers all run on one device, and never wait for the host."""

    def __init__(self, recordings: Recordings[Value, Any], layers: Iterable[DecoderLayer]) -> None:
        self._recordings = recordings
        self._preparers = list(dict.fromkeys(layer.prepare for layer in layers))

    def frame(self) -> AbstractContextManager[None]:
        return self._recordings.frame()

    def run(
        self, h: Value, forward: ForwardPass, with_logits: bool, layers: Callable[[], list[Value]]
    ) -> list[Value]:
        """Returns what `layers` makes of `h`."""
        for prepare in self._preparers:
            forward.once(prepare)
        adapters = frozenset(share.adapter for span in forward.batch.spans for share in span.mix)
        values = [h] if forward.layer_inputs is None else [h, forward.layer_inputs]
        return self._recordings.run((adapters, with_logits), values, layers)

    def clear(self) -> None:
        self._recordings.clear()


class ReplayedLoraSet(LoraSet):
    """A graph refers to its adapters' weights, so the recordings end whenever the adapters change."""

    def __init__(
        self, sites: Sequence[LayerSites], layer_ops: Mapping[int, Ops[Value]], exact: bool, replay: Replay
    ) -> None:
        super().__init__(sites, layer_ops, exact)
        self._replay = weakref.ref(
            replay
        )  # this set may outlive its shard, and must not keep its weights and KV

    def hold(self, key: str, updates: LoraUpdates) -> None:
        self._end_recordings()
        super().hold(key, updates)

    def drop(self, key: str) -> None:
        self._end_recordings()
        super().drop(key)

    def _end_recordings(self) -> None:
        if replay := self._replay():
            replay.clear()
