"""A stage's copy of each slot's page table, so that a frame need name only the pages that it writes."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from cluster.protocol.frame import FrameSpan
from engines.batch import PAGE_TOKENS, Batch, Span, pages_for
from engines.capabilities import MAX_SLOTS


class PageTables:
    def __init__(self, context: int) -> None:
        self._context = context
        self._tables: dict[int, NDArray[np.int32]] = defaultdict(self._new_table)
        self._window_tables: dict[int, NDArray[np.int32]] = defaultdict(self._new_table)
        self._lengths = [0] * MAX_SLOTS

    def update(self, spans: Sequence[FrameSpan]) -> Batch:
        """Records the spans' pages, and returns their batch. Its page tables hold until the next update."""
        return Batch(tuple(map(self._update, spans)))

    def _update(self, span: FrameSpan) -> Span:
        if span.slot >= MAX_SLOTS or span.end > self._context:
            raise ValueError("the frame names a slot or a position beyond the plan's")
        length = pages_for(span.end)
        if span.first_page > self._lengths[span.slot] or span.first_page + len(span.pages) != length:
            raise ValueError(f"the frame's pages don't continue the page table of slot {span.slot}")

        table = self._tables[span.slot]
        table[span.first_page : length] = span.pages
        self._lengths[span.slot] = length
        return Span(
            slot=span.slot,
            position=span.position,
            count=span.rows,
            pages=table[:length],
            logit_rows=span.logit_rows,
            prompt=span.prompt,
            length=span.length,
            mix=span.mix,
            window_pages=self._update_window(span, length) if span.window_pages else None,
            source_cell=span.source_cell,
            saves=span.saves,
            places=span.places,
            bidirectional=span.bidirectional,
        )

    def _update_window(self, span: FrameSpan, length: int) -> NDArray[np.int32]:
        if not length - span.position // PAGE_TOKENS <= len(span.window_pages) <= length:
            raise ValueError(f"the frame's window pages don't cover the rows of slot {span.slot}")
        table = self._window_tables[span.slot]
        table[length - len(span.window_pages) : length] = span.window_pages
        return table[:length]

    def _new_table(self) -> NDArray[np.int32]:
        return np.zeros(pages_for(self._context), np.int32)
