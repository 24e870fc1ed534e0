"""One layer's KV pages: a tensor of keys and one of values, each with a row for each position of the pool."""

from enum import Enum, auto

from engines.backends.ggml.device import GgmlDevice, TensorType
from engines.backends.ggml.graph import Graph
from engines.backends.ggml.library import F16, F32, I32, PREC_F32, Q8_0, Tensor, fields, shape, strides
from engines.backends.ggml.tape import GgmlValue
from engines.backends.ops import Heads
from engines.batch import PAGE_TOKENS
from engines.errors import DeviceError
from engines.formats.layouts import GROUP

LENGTH_STEP = 256  # contexts are padded to this, so that one graph serves as many tokens. CUDA needs it too.


class KvAccess(Enum):
    """How attention reads the pages. A device takes the first that it can."""

    ROW_LISTS = auto()  # flash attention reads them where they lie
    GATHERED = auto()  # flash attention reads a copy
    PLAIN = auto()  # two products and a softmax read a copy


class GgmlCache(GgmlValue):
    """Its `rows` are the pool's positions."""

    __slots__ = ("access",)

    access: KvAccess


def new_cache(device: GgmlDevice, heads: Heads, pages: int, exact: bool, q8: bool) -> GgmlCache:
    width = heads.kv * heads.dim
    kind = F32 if exact else F16
    if q8:
        kind = Q8_0
        width += -width % GROUP
    pool = TensorType(kind, (width, pages * PAGE_TOKENS))
    cache = GgmlCache()
    cache.access = _choose_access(device, heads, pool)
    cache.owned = device.allocate([pool] * heads.kv_vectors, weights=False)
    cache.ref = cache.owned.resident
    cache.rows = pages * PAGE_TOKENS
    return cache


def gathered(graph: Graph, heads: Heads, pool: Tensor, rows: Tensor, access: KvAccess) -> Tensor:
    """Copies the pool's `rows`, which are [length, sequences], and returns [width, length, sequences]."""
    length, sequences, _, _ = shape(rows)
    listed = graph.reshape(rows, length * sequences)
    width = shape(pool)[0]
    row_bytes = strides(pool)[1]
    kind = fields(pool).type
    if row_bytes % 4 or (kind == Q8_0 and (heads.dim % GROUP or access is KvAccess.PLAIN)):
        copy = graph.op("get_rows", pool, listed)
        if access is KvAccess.GATHERED:
            copy = graph.op("cast", copy, F16)
    else:  # `get_rows` would widen anything but integers to f32
        words = graph.op("get_rows", graph.retyped(pool, I32, row_bytes // 4), listed)
        copy = graph.retyped(words, kind, width)
    return graph.reshape(copy, width, length, sequences)


def by_head(graph: Graph, heads: Heads, stored: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Views the keys and the values of [width, length, sequences] as [dim, length, KV heads, sequences]."""

    def view(x: Tensor, dim: int) -> Tensor:
        _, length, sequences, _ = shape(x)
        _, row, sequence, _ = strides(x)
        head = graph.ggml.row_size(fields(x).type, heads.dim)
        return graph.swap_middle(graph.view(x, (dim, heads.kv, length, sequences), (head, row, sequence)))

    return view(stored[0], heads.dim), view(stored[-1], heads.dim - heads.unread)


def flash(
    graph: Graph, heads: Heads, queries: Tensor, stored: list[Tensor], mask: Tensor, rows: Tensor | None
) -> Tensor:
    """Takes queries of [dim, count, heads, sequences], and gives [dim, heads, count, sequences]."""
    arguments = (queries, *by_head(graph, heads, stored), mask)
    if rows is None:
        mixed = graph.op("flash_attn_ext", *arguments, heads.scale, 0, heads.cap)
    else:
        mixed = graph.op("flash_attn_ext_rows", *arguments, rows, heads.scale, 0, heads.cap)
    graph.ggml.prec_set_acc(mixed, PREC_F32)
    return mixed


def _choose_access(device: GgmlDevice, heads: Heads, pool_type: TensorType) -> KvAccess:
    graph = Graph(device)
    pool = graph.new(pool_type.kind, *pool_type.sizes)
    write = graph.op("set_rows", pool, graph.new(F32, pool_type.sizes[0]), graph.new(I32, 1))
    if not device.supports(write):  # Vulkan limits a tensor's size
        size = graph.ggml.nbytes(pool) >> 20
        raise DeviceError(f"{device.name} can't hold a layer's keys of {size} MiB. Try a smaller --context.")
    # A GPU's flash attention computes in f16, and would first convert all of a pool of another type.
    is_cpu = device.name == "cpu"
    if pool_type.kind == F32 and not is_cpu:
        return KvAccess.PLAIN
    splits_groups = pool_type.kind == Q8_0 and (heads.dim % GROUP or heads.unread % GROUP)
    if splits_groups and not heads.dim % GROUP:
        return KvAccess.PLAIN
    queries = graph.new(F32, heads.dim, 1, heads.queries)
    mask = graph.new(F16, LENGTH_STEP)
    rows = graph.new(I32, LENGTH_STEP)
    # With row lists, Metal reserves room for a copy of the whole pool in every graph.
    may_list = (pool_type.kind == F16 and device.name != "mps") or (is_cpu and not splits_groups)
    if may_list and device.supports(flash(graph, heads, queries, [pool], mask, rows)):
        return KvAccess.ROW_LISTS
    copy = gathered(graph, heads, pool, rows, KvAccess.GATHERED)
    return (
        KvAccess.GATHERED
        if device.supports(flash(graph, heads, queries, [copy], mask, None))
        else KvAccess.PLAIN
    )
