"""The gated delta net for a whole batch. All but the delta rule runs on all sequences at once."""

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from engines.backends.delta_net import CONV_TAPS, ZEROS, DeltaHeads, segments_of
from engines.backends.mlx.cells import TAIL_ROWS, Cell, Cells
from engines.backends.mlx.delta_rule import Tokens, advance
from engines.backends.mlx.elementwise import Elementwise
from engines.backends.mlx.frame import Frame
from engines.batch import Batch

UNIT_EPSILON = 1e-6  # is added to the squared length of a query or key


class DeltaNet:
    """The function that `Ops.delta_net` returns."""

    def __init__(self, heads: DeltaHeads, batch: Batch, elementwise: Elementwise, frame: Frame) -> None:
        self._heads = heads
        self._batch = batch
        self._elementwise = elementwise
        self._frame = frame
        self._check_cells = frame.preparation.for_each_pool(batch.check_cells)
        self._segments = segments_of(batch)
        self._declared = self._declare_cells()
        windows = self._convolution_windows()
        self._windows = mx.array(windows)
        self._tails = mx.array(windows[:, 1:])  # what each row leaves for the next

    def __call__(
        self,
        qkvz: mx.array,
        strengths: mx.array,
        cells: Cells,
        taps: mx.array,
        decay: mx.array,
        norm: mx.array,
        /,
    ) -> mx.array:
        heads = self._heads
        self._check_cells(len(cells.held))
        self._frame.use(cells, self._declared)
        starts = [
            cells.zeros if first.source == ZEROS else cells.held[first.source] for first, *_ in self._segments
        ]
        history = mx.concatenate([*(cell.tail for cell in starts), qkvz[:, : heads.channels]])
        convolved = (history[self._windows] * taps.reshape(CONV_TAPS, -1)).sum(axis=1)
        tokens = self._tokens(self._elementwise.sigmoid_gate(convolved, convolved), strengths, decay)
        outputs = []
        for start, segments in zip(starts, self._segments, strict=True):
            state = start.state
            for segment in segments:
                if segment.rows:
                    out, state = advance(heads, state, tokens.rows(segment.first_row, segment.rows))
                    outputs.append(out)
                tail = history[self._tails[segment.first_row + segment.rows - 1]]
                cells.held[segment.target] = Cell(state, tail)
                self._frame.note_writes(cells.held[segment.target])
        normed = mx.fast.rms_norm(mx.concatenate(outputs), norm[0], heads.epsilon)
        return self._elementwise.silu_gate(qkvz[:, heads.channels :], normed.flatten(1))

    def _declare_cells(self) -> int:
        """Frames share a graph if their segments differ only in the numbers of the cells."""
        preparation = self._frame.preparation
        if any(span.position == 0 for span in self._batch.spans):
            preparation.close()  # a trace can't capture the zeros, since unused cells share them as arguments
        places: dict[int, int] = {}
        preparation.note(self._heads)
        for index, segments in enumerate(self._segments):
            for segment in segments:
                source = places.setdefault(segment.source, len(places))
                target = places.setdefault(segment.target, len(places))
                preparation.note(index, segment.rows, source, target)
        return self._frame.declare_parts(list(places))

    def _convolution_windows(self) -> NDArray[np.int32]:
        """Returns [rows, CONV_TAPS]: what each row reads of the history, which is the tails and then the batch."""
        windows = []
        row = TAIL_ROWS * len(self._batch.spans)
        for index, span in enumerate(self._batch.spans):
            own = np.concatenate([TAIL_ROWS * index + np.arange(TAIL_ROWS), row + np.arange(span.count)])
            windows.append(own[np.arange(span.count)[:, None] + np.arange(CONV_TAPS)])
            row += span.count
        return np.concatenate(windows).astype(np.int32)

    def _tokens(self, channels: mx.array, strengths: mx.array, decay: mx.array) -> Tokens:
        heads = self._heads
        both = channels[:, : 2 * heads.key_width].reshape(len(channels), 2, heads.keys, heads.key_dim)
        normed = mx.fast.rms_norm(
            both, None, UNIT_EPSILON / heads.key_dim
        )  # each has a length of sqrt(key_dim)
        b, a = mx.split(strengths, 2, axis=1)
        rates, biases = mx.split(decay, 2, axis=1)
        return Tokens(
            queries=normed[:, 0] / heads.key_dim,
            keys=normed[:, 1] * heads.key_dim**-0.5,
            values=mx.unflatten(channels[:, 2 * heads.key_width :], 1, (heads.values, -1)),
            log_decays=self._elementwise.log_decays(a, rates, biases),
            betas=mx.sigmoid(b),
        )
