"""A shard that runs a batch's sequences one after another."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from engines.batch import Batch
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

    def embed(self, tokens: Sequence[int]) -> Tensor:
        """Only the tokens, [rows, 1]. Embedding them may need positions, which come with the batch."""
        self._need_head()
        return torch.tensor(tokens, dtype=torch.long)[:, None]

    @torch.no_grad()
    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        batch.check(self.pages)
        width, dtype = (1, torch.long) if self.first else (self.width, torch.float32)
        if hidden.shape != (batch.rows, width):
            raise ValueError(f"expected hidden states {[batch.rows, width]}, not {list(hidden.shape)}")
        pieces = hidden.to(self.device, dtype, copy=True).split([span.count for span in batch.spans])
        outputs = []
        for span, rows in zip(batch.spans, pieces, strict=True):
            state = self.slots.take(span)
            outputs.append(
                self.runner.run(state, rows, span.logit_rows if self.last else span.count, span.prompt)
            )
            self.slots.put(span, state)
        return torch.cat(outputs)

    @torch.no_grad()
    def logits(self, hidden: Tensor) -> Tensor:
        self._need_head()
        if not len(hidden):
            return torch.empty(0, self.vocab_size)
        return self.runner.logits(hidden.to(self.device, torch.float32)).float().cpu()

    def _need_head(self) -> None:
        if not self.first:
            raise ValueError("only the shard with layer 0 holds the head")
