"""Gemma's attention within an image, whose rows see each other in both directions.

The backends' attention is causal. Once it has stored the image's keys and values, each of the image's queries is
run again as if it stood at the image's last position, with a window that still begins where its own does.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from engines.backends.ops import Attend, Heads, Ops, Value
from engines.batch import Batch, Span
from engines.capabilities import Bidirectional


def prepare_attention(ops: Ops[Value], heads: Heads, batch: Batch) -> Attend[Value]:
    """Like `ops.attention`, for spans that may be bidirectional."""
    causal = ops.attention(heads, batch)
    by_window = _image_queries(heads, batch)
    if not by_window:
        return causal
    take_queries = ops.columns(np.arange(heads.queries * heads.dim))
    passes = [
        (
            list(spans),
            ops.attention(replace(heads, window=window, borrows_kv=True), Batch(tuple(spans.values()))),
        )
        for window, spans in by_window.items()
    ]
    order = list(range(batch.rows))
    for index, row in enumerate((row for rows, _ in passes for row in rows), batch.rows):
        order[row] = index

    def attend(qkv: Value, cache: Value, sinks: Value | None = None) -> Value:
        queries = take_queries(qkv)
        outputs = [causal(qkv, cache, sinks)]
        outputs += (again(ops.take_rows(queries, rows), cache, sinks) for rows, again in passes)
        return ops.take_rows(ops.concat_rows(outputs), order)

    return attend


def _image_queries(heads: Heads, batch: Batch) -> dict[int, dict[int, Span]]:
    """Returns a span of one query for each row that sees later ones: by the window that it needs, and by row."""
    kinds = (Bidirectional.ALL, Bidirectional.WINDOWED) if heads.window else (Bidirectional.ALL,)
    by_window = defaultdict[int, dict[int, Span]](dict)
    first_row = 0
    for span in batch.spans:
        if span.bidirectional in kinds:
            last = replace(span, position=span.end - 1, count=1)
            for position in range(span.position, last.position):
                sees_start = not heads.window or position < heads.window
                window = 0 if sees_start else heads.window + last.position - position
                by_window[window][first_row + position - span.position] = last
        first_row += span.count
    return by_window
