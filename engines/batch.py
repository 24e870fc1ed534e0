"""Which sequences a batch's rows belong to, and where their KV lies."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engines.buffers import HiddenStates
from engines.capabilities import Bidirectional

PAGE_TOKENS = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def pages_behind(position: int, window: int) -> range:
    """Returns the places of the earlier pages that a windowed layer reads for the token at a page boundary."""
    return range(max(0, position + 1 - window) // PAGE_TOKENS, position // PAGE_TOKENS)


@dataclass(frozen=True)
class LoraWeight:
    """One adapter's part in a sequence."""

    adapter: str  # its key, which changes with its weights
    weight: float


Mix = tuple[LoraWeight, ...]


class Save(NamedTuple):
    """Tells recurrent layers to leave in a cell their state after the sequence's first `position` tokens."""

    position: int
    cell: int


@dataclass(frozen=True, eq=False)
class Span:
    """Consecutive tokens of one sequence."""

    slot: int
    position: int  # of the first token, counted from the sequence's start
    count: int
    # The sequence's pages, up to the one that holds the last token. It is valid only during `forward`.
    pages: NDArray[np.int32]
    logit_rows: int  # how many of its last rows return to the head, which computes their logits
    prompt: int = 0  # how many of the sequence's tokens are its prompt
    length: int = 0  # how many tokens the sequence has so far, which may be more than `end`
    mix: Mix = ()
    # Windowed layers read this in place of `pages`. What it lists before the window may be any sequence's.
    window_pages: NDArray[np.int32] | None = None
    # Recurrent layers start from the state in this cell or, at position 0, from zeros.
    source_cell: int = 0
    # In order of position. The last is at `end`, and only its cell may be the source.
    saves: tuple[Save, ...] = ()
    # For multimodal RoPE, three numbers a row: its position, and its row and column in an image or else zeros.
    places: tuple[int, ...] = ()
    bidirectional: int = Bidirectional.NONE  # if it is anything else, the span is the rest of one image

    @property
    def end(self) -> int:
        return self.position + self.count


@dataclass(frozen=True, eq=False)
class ImageRows:
    """The rows of a batch that stand for images, and the encoder's features for them."""

    rows: tuple[int, ...]
    embeddings: HiddenStates | None  # in place of their tokens'. Only the first shard gets them.
    additions: tuple[HiddenStates, ...] = ()  # one for each of the shard's first layers, added after it

    def after(self, layers: int) -> "ImageRows | None":
        """Returns what is left for the shards behind one of so many layers."""
        return ImageRows(self.rows, None, self.additions[layers:]) if self.additions[layers:] else None


@dataclass(frozen=True, eq=False)
class Batch:
    spans: tuple[Span, ...]
    images: ImageRows | None = None

    @property
    def rows(self) -> int:
        return sum(span.count for span in self.spans)

    def positions(self) -> list[int]:
        return [position for span in self.spans for position in range(span.position, span.end)]

    def logit_row_indices(self) -> list[int]:
        rows: list[int] = []
        end = 0
        for span in self.spans:
            end += span.count
            rows.extend(range(end - span.logit_rows, end))
        return rows

    def of_logit_rows(self) -> "Batch":
        spans = (span for span in self.spans if span.logit_rows)
        return Batch(tuple(replace(s, position=s.end - s.logit_rows, count=s.logit_rows) for s in spans))

    def for_windows(self) -> "Batch":
        """Returns the batch as windowed layers see it."""
        spans = (s if s.window_pages is None else replace(s, pages=s.window_pages) for s in self.spans)
        return Batch(tuple(spans))

    def check_cells(self, cell_count: int) -> None:
        """Raises ValueError unless recurrent layers can run the spans side by side."""
        written: list[int] = []
        read: set[int] = set()
        for span in self.spans:
            positions = [save.position for save in span.saves]
            if not positions or positions != sorted(positions):
                raise ValueError("a span's recurrent state is saved nowhere, or out of order")
            if positions[0] <= span.position or positions[-1] != span.end:
                raise ValueError(f"a span up to {span.end} saves its recurrent state at {positions}")
            written += [save.cell for save in span.saves]
            if span.position and span.source_cell != written[-1]:
                read.add(span.source_cell)
        if not all(0 <= cell < cell_count for cell in [*written, *read]):
            raise ValueError(f"a span names a cell outside the pool of {cell_count}")
        if len(read.union(written)) != len(read) + len(written):
            raise ValueError("a batch writes a cell that it also uses for something else")

    def check(self, page_count: int) -> None:
        """Raises ValueError for a malformed span, which a peer may have sent.

        It looks only at the pages that are written, so its cost doesn't grow with the context.
        Attention checks the pages that it reads.
        """
        for span in self.spans:
            if span.position < 0 or span.count < 1 or not 0 <= span.logit_rows <= span.count:
                raise ValueError(f"a span wants {span.logit_rows} of {span.count} tokens at {span.position}")
            if span.places and len(span.places) != 3 * span.count:
                raise ValueError(f"a span has {len(span.places)} numbers for the places of {span.count} rows")
            if len(span.pages) != pages_for(span.end):
                raise ValueError(f"a span lists {len(span.pages)} pages for {span.end} tokens")
            for page in span.pages[span.position // PAGE_TOKENS :].tolist():
                if not 0 <= page < page_count:
                    raise ValueError(f"a span names a page outside the pool of {page_count}")
