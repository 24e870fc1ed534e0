"""Paged attention. Sequences with as many rows, and contexts of about one length, share a kernel's launch."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engines.backends.ggml.graph import Columns, Graph
from engines.backends.ggml.kv import LENGTH_STEP, GgmlCache, KvAccess, by_head, flash, gathered
from engines.backends.ggml.library import Tensor, shape, strides
from engines.backends.ggml.programs import Emitter
from engines.backends.ggml.tape import GgmlValue, Tape, bound, ref_of
from engines.backends.ops import Attend, Heads
from engines.backends.sizes import GATHER_TOKENS, SCORE_PAIRS
from engines.batch import PAGE_TOKENS, Batch, Span

SHORT_CONTEXT = 1024  # up to which all lengths go together. Above it, those within a factor of two do.

_WITHIN_PAGE = np.arange(PAGE_TOKENS, dtype=np.int32)


class _Member(NamedTuple):
    span: Span
    first_row: int  # in the batch
    seen: NDArray[np.int32]  # the pool's rows that any of its queries sees


def attention(tape: Tape, heads: Heads, batch: Batch) -> Attend[GgmlValue]:
    members = []
    first_row = 0
    for span in batch.spans:
        members.append(_Member(span, first_row, _seen_rows(heads, span)))
        first_row += span.count
    pages = np.concatenate([span.pages for span in batch.spans])
    # As unsigned, a negative number is larger than any pool.
    rows_needed = PAGE_TOKENS * (int(pages.astype(np.uint32).max()) + 1)
    reorders, arrays = _arrays(heads, members)
    inputs = [tape.input(array) for array in arrays]
    tape.preparation.note(heads, reorders)
    emitters: dict[KvAccess, Emitter] = {}

    @tape.preparation.for_each_pool
    def check_pages(pool_rows: int) -> None:
        if rows_needed > pool_rows:
            raise ValueError("a span names a page outside the pool")

    def attend(qkv: GgmlValue, cache: GgmlValue, sinks: GgmlValue | None = None) -> GgmlValue:
        assert isinstance(cache, GgmlCache)
        check_pages(cache.rows)
        emitter = emitters.get(cache.access)
        if emitter is None:
            emitter = emitters[cache.access] = bound(_emit, heads, cache.access, reorders)
        return tape.record(qkv.rows, (emitter, qkv.ref, cache.ref, sinks and sinks.ref, *map(ref_of, inputs)))

    return attend


def _seen_rows(heads: Heads, span: Span) -> NDArray[np.int32]:
    start = max(0, span.position + 1 - heads.window) if heads.window else 0
    rows = (span.pages[start // PAGE_TOKENS :, None] * PAGE_TOKENS + _WITHIN_PAGE).ravel()
    return rows[start % PAGE_TOKENS :][: span.end - start]


def _arrays(heads: Heads, members: list[_Member]) -> tuple[bool, list[NDArray[Any]]]:
    """Says whether the rows are reordered, and lists those to write, any new order, and each group's rows and mask."""
    groups = _groups(members)
    arrays: list[NDArray[Any]] = [np.concatenate([seen[-span.count :] for span, _, seen in members])]
    grouped = [member for group in groups for member in group]
    reorders = any(one is not other for one, other in zip(grouped, members, strict=True))
    if reorders:
        order = np.concatenate([np.arange(first, first + span.count) for span, first, _ in grouped])
        arrays += [order.astype(np.int32), order.argsort().astype(np.int32)]
    for group in groups:
        arrays += _rows_and_mask(heads, group)
    return reorders, arrays


def _groups(members: list[_Member]) -> list[list[_Member]]:
    alike = defaultdict[tuple[int, int], list[_Member]](list)
    for member in members:
        alike[member.span.count, _longest_alike(len(member.seen))].append(member)
    return [group for _, group in sorted(alike.items())]


def _longest_alike(length: int) -> int:
    return 1 << (max(length, SHORT_CONTEXT) - 1).bit_length()


def _rows_and_mask(heads: Heads, group: list[_Member]) -> list[NDArray[Any]]:
    """Returns [sequences, length] and [sequences, 1, count, length]."""
    count = group[0].span.count
    length = max(len(member.seen) for member in group)
    length += -length % LENGTH_STEP
    rows = np.empty((len(group), length), np.int32)
    # A query's mask is the one before it, moved on by one position. All are views of one line.
    lines = np.full((len(group), length + count - 1), -np.inf, np.float16)
    for index, (_, _, seen) in enumerate(group):
        rows[index, : len(seen)] = seen
        rows[index, len(seen) :] = seen[0]  # any other row may hold NaN, which a mask doesn't hide
        lines[index, max(0, len(seen) - heads.window) if heads.window else 0 : len(seen)] = 0
    steps = (lines.strides[0], 0, -lines.itemsize, lines.itemsize)
    mask = np.ndarray((len(group), 1, count, length), np.float16, lines, (count - 1) * lines.itemsize, steps)
    return [rows, mask]


def _emit(
    heads: Heads,
    access: KvAccess,
    reorders: bool,
    graph: Graph,
    qkv: Columns,
    pools: Sequence[Tensor],
    sinks: Columns | None,
    *inputs: Columns,
) -> Columns:
    written, *rest = (tensor for (tensor,) in inputs)
    query_width = heads.queries * heads.dim
    queries = _read_first(graph, heads, graph.columns(qkv, 0, query_width))
    graph.compute(queries)
    if not heads.borrows_kv:
        width = heads.kv * heads.dim
        for index, pool in enumerate(pools):
            start = query_width + index * width
            new = _read_first(graph, heads, graph.columns(qkv, start, start + width))
            graph.set_rows(pool, graph.padded(new, shape(pool)[0]), written)
    if reorders:
        order, inverse, *rest = rest
        queries = graph.op("get_rows", queries, order)

    latest = [graph.latest(pool) for pool in pools]
    outputs = []
    first_row = 0
    for rows, mask in _launches(graph, access, rest):
        _, count, _, sequences = shape(mask)
        row = strides(queries)[1]
        sizes = (heads.dim, heads.queries, count, sequences)
        own = graph.swap_middle(
            graph.view(queries, sizes, (4 * heads.dim, row, count * row), first_row * row)
        )
        mixed = _attend(graph, heads, access, own, latest, rows, mask, sinks[0] if sinks else None)
        outputs.append(graph.flat(graph.padded(mixed, heads.dim, left=True)))
        first_row += count * sequences
    joined = graph.concat(outputs, axis=1)
    return [graph.op("get_rows", joined, inverse) if reorders else joined]


def _launches(graph: Graph, access: KvAccess, groups: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Takes each group's rows and mask in turn. It cuts a group whose copy of the KV would be too large."""
    for rows, mask in zip(groups[::2], groups[1::2], strict=True):
        length, sequences, _, _ = shape(rows)
        most = sequences if access is KvAccess.ROW_LISTS else max(1, GATHER_TOKENS // _longest_alike(length))
        for start in range(0, sequences, most):
            some = min(most, sequences - start)
            yield graph.slice(rows, 1, start, some), graph.slice(mask, 3, start, some)


def _read_first(graph: Graph, heads: Heads, x: Tensor) -> Tensor:
    """Moves each head's unread dimensions to its end. The kernels for latent attention want the values first."""
    if not heads.unread:
        return x
    each = graph.heads(x, heads.dim)
    read = graph.slice(each, 0, heads.unread, heads.dim - heads.unread)
    return graph.flat(graph.concat([read, graph.slice(each, 0, 0, heads.unread)], axis=0))


def _attend(
    graph: Graph,
    heads: Heads,
    access: KvAccess,
    queries: Tensor,
    pools: list[Tensor],
    rows: Tensor,
    mask: Tensor,
    sinks: Tensor | None,
) -> Tensor:
    if access is KvAccess.ROW_LISTS:
        mixed = flash(graph, heads, queries, pools, mask, rows)
    else:
        copies = [gathered(graph, heads, pool, rows, access) for pool in pools]
        if access is KvAccess.PLAIN:
            return _plain(graph, heads, queries, copies, mask, sinks)
        mixed = flash(graph, heads, queries, copies, mask, None)
    graph.ggml.flash_attn_ext_add_sinks(mixed, sinks)
    return mixed


def _plain(
    graph: Graph, heads: Heads, queries: Tensor, copies: list[Tensor], mask: Tensor, sinks: Tensor | None
) -> Tensor:
    """Takes a few queries at a time, which bounds the memory for their scores."""
    keys, values = by_head(graph, heads, copies)
    values = graph.op("cont", graph.op("transpose", values))
    length, count, _, sequences = shape(mask)
    step = max(1, SCORE_PAIRS // (length * sequences))
    outputs = []
    for start in range(0, count, step):
        some = min(step, count - start)
        scores = graph.matmul(keys, graph.slice(queries, 1, start, some))
        scale = heads.scale
        if heads.cap:
            scores = graph.op("tanh", graph.op("scale", scores, scale / heads.cap))
            scale = heads.cap
        weights = graph.op(
            "soft_max_ext", scores, graph.contiguous(graph.slice(mask, 1, start, some)), scale, 0
        )
        graph.ggml.soft_max_add_sinks(weights, sinks)
        outputs.append(graph.contiguous(graph.swap_middle(graph.matmul(values, weights))))
    return graph.concat(outputs, axis=2)
