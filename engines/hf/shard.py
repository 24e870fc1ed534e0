"""A shard that runs a batch's sequences one after another."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engines.backends.tensors import to_hidden_states, to_tensor
from engines.batch import Batch
from engines.buffers import HiddenStates
from engines.hf.runners import Runner
from engines.hf.slots import Slots


@dataclass(frozen=True)
class HfShard:
    runner: Runner
    slots: Slots
    device: torch.device
    pages: int
    width: int
    vocab_size: int
    first: bool
    last: bool
    adapters: None = None

    @torch.no_grad()
    def forward(self, inputs: Sequence[int] | HiddenStates, batch: Batch) -> HiddenStates:
        batch.check(self.pages)
        pieces = self._rows(inputs, batch).split([span.count for span in batch.spans])
        outputs = []
        for span, rows in zip(batch.spans, pieces, strict=True):
            state = self.slots.take(span)
            output_rows = span.logit_rows if self.last else span.count
            outputs.append(self.runner.run(state, rows, output_rows, span.prompt))
            self.slots.put(span, state)
        return to_hidden_states(torch.cat(outputs))

    @torch.no_grad()
    def logits(self, hidden: HiddenStates) -> NDArray[np.float32]:
        self._need_head()
        if not hidden.rows:
            return np.empty((0, self.vocab_size), np.float32)
        logits = self.runner.logits(to_tensor(hidden).to(self.device, torch.float32))
        return logits.float().cpu().contiguous().numpy()

    def _rows(self, inputs: Sequence[int] | HiddenStates, batch: Batch) -> Tensor:
        """Returns the inputs on the device. Tokens become [rows, 1], since the model embeds them itself."""
        if isinstance(inputs, HiddenStates):
            if self.first:
                raise ValueError("the shard with layer 0 takes tokens, not hidden states")
            expected = [batch.rows, self.width]
            if [inputs.rows, inputs.width] != expected:
                raise ValueError(f"expected hidden states {expected}, not {[inputs.rows, inputs.width]}")
            return to_tensor(inputs).to(self.device, torch.float32)
        self._need_head()
        if len(inputs) != batch.rows:
            raise ValueError(f"expected {batch.rows} tokens, not {len(inputs)}")
        return torch.tensor(inputs, dtype=torch.long, device=self.device)[:, None]

    def _need_head(self) -> None:
        if not self.first:
            raise ValueError("only the shard with layer 0 holds the head")
