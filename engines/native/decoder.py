"""The decoder's arithmetic, over a backend's opaque values."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from engines.adapters.lora_set import LoraSet
from engines.backends.ops import Floats, Ops, Value
from engines.batch import Batch
from engines.buffers import HiddenStates
from engines.interface import LOGIT_ROWS
from engines.native.config import DecoderConfig
from engines.native.forward_pass import ForwardPass
from engines.native.group import Group
from engines.native.head import DecoderHead
from engines.native.image_rows import with_addition, with_embeddings
from engines.native.layer import DecoderLayer
from engines.native.layer_inputs import CarriedInputs
from engines.native.replay import Replay, is_replayable


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """The native engine's `Shard`."""

    config: DecoderConfig
    ops: Ops[Value]  # of the head and the carried inputs
    layer_ops: dict[int, Ops[Value]]  # another backend's, for a layer that the device's own can't run
    exact: bool
    pages: int
    layers: dict[int, DecoderLayer]
    states: dict[int, Value]
    head: DecoderHead | None
    adapters: LoraSet
    carried: CarriedInputs | None  # of a model with per-layer inputs
    # A shard with all the layers computes a frame's logits in the frame's own graph, and keeps them for `logits`.
    logits_ahead: bool = False
    group: Group | None = None  # with which a member's layers gather their values
    replay: Replay | None = None  # if its backend can run a frame on the graph of an earlier one
    _ahead: list[tuple[HiddenStates, Floats]] = field(default_factory=list)

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    def forward(self, inputs: Sequence[int] | HiddenStates, batch: Batch) -> HiddenStates:
        batch.check(self.pages)
        self._ahead.clear()
        if self.replay and is_replayable(batch):
            with self.replay.frame():
                h, forward = self._begin(inputs, batch)
                with_logits = self._computes_logits(forward)
                results = self.replay.run(h, forward, with_logits, lambda: self._run_layers(h, forward))
        else:
            h, forward = self._begin(inputs, batch)
            results = self._run_layers(h, forward)
        if self._computes_logits(forward):
            return self._download_with_logits(*results)
        return forward.ops.download(results[0])

    def logits(self, hidden: HiddenStates) -> Floats:
        if self._ahead and self._ahead[0][0] is hidden:
            return self._ahead.pop()[1]
        h = self._upload(hidden, hidden.rows, self.config.width)
        return self.ops.download_floats(self._logits_of(h))

    def _begin(self, inputs: Sequence[int] | HiddenStates, batch: Batch) -> tuple[Value, ForwardPass]:
        h, layer_inputs = self._first_rows(inputs, batch)
        forward = ForwardPass(self.ops, batch, self.adapters)
        forward.layer_inputs = layer_inputs
        forward.group = self.group
        return h, forward

    def _run_layers(self, h: Value, forward: ForwardPass) -> list[Value]:
        """Returns the rows that leave the shard, and then any logits that are computed ahead."""
        for index, layer in self.layers.items():
            h = forward.move_to(self.layer_ops[index], h, self.exact)
            h = layer(h, self.states[index], forward)  # [rows, width]
            if not forward.batch.spans:  # all state is written, and no row needs logits
                break
            if forward.batch.images:
                h = with_addition(h, forward.batch, index - min(self.layers), forward.ops, self.exact)
        if self.carried and self.carried.leaving:
            h = forward.move_to(self.ops, h, self.exact)
            assert forward.layer_inputs is not None
            h = self.ops.concat_columns([h, self.carried.leaving(forward.layer_inputs)])
        return [h, self._logits_of(h)] if self._computes_logits(forward) else [h]

    def _computes_logits(self, forward: ForwardPass) -> bool:
        return self.logits_ahead and forward.ops is self.ops and 0 < forward.batch.rows <= LOGIT_ROWS

    def _download_with_logits(self, h: Value, logits: Value) -> HiddenStates:
        self.ops.evaluate([h, logits])
        hidden = self.ops.download(h)
        self._ahead.append((hidden, self.ops.download_floats(logits)))
        return hidden

    def _logits_of(self, h: Value) -> Value:
        config = self.config
        ops = self.ops
        head = self._head()
        logits = ops.to_f32(head.output(head.norm(h)))
        if config.logit_divisor != 1:
            logits = ops.scale(logits, 1 / config.logit_divisor)
        return ops.soft_cap(logits, config.logit_cap) if config.logit_cap else logits

    def _head(self) -> DecoderHead:
        if self.head is None:
            raise ValueError("only the shard with layer 0 holds the head")
        return self.head

    def _first_rows(self, inputs: Sequence[int] | HiddenStates, batch: Batch) -> tuple[Value, Value | None]:
        """Returns the hidden states for the first layer, and any per-layer inputs."""
        rows = batch.rows
        if isinstance(inputs, HiddenStates):
            if self.carried is None:
                return self._upload(inputs, rows, self.config.width), None
            both = self._upload(inputs, rows, self.carried.arriving_width)
            return self.carried.hidden(both), self.carried.arrived(both)
        if len(inputs) != rows:
            raise ValueError(f"expected {rows} tokens for the spans, not {len(inputs)}")
        head = self._head()
        h = with_embeddings(head.embed(inputs), batch, self.ops, self.exact)
        return h, head.layer_inputs(inputs, h, self.ops) if head.layer_inputs else None

    def _upload(self, hidden: HiddenStates, rows: int, width: int) -> Value:
        expected = [rows, width]
        given = [hidden.rows, hidden.width]
        if given != expected:
            raise ValueError(f"expected hidden states {expected}, not {given}")
        return self.ops.upload(hidden, self.exact)
