"""Every backend's RoPE, paged attention and pages."""

import random
from dataclasses import replace

import pytest
import torch

from engines.backends.ops import Heads, Rotary
from engines.batch import PAGE_TOKENS, Batch, pages_behind
from tests.support.conformance import assert_conforms, get, noise, put, put_copy
from tests.support.shards import span

GROUPED = Heads(6, 2, 64, 0.125)
HEADS = {
    "grouped": GROUPED,
    "ungrouped": Heads(2, 2, 128, 0.1),
    "wide rows": Heads(18, 18, 128, 0.1),
    "one kv head": Heads(5, 1, 32, 0.2),
    "odd dim": Heads(4, 2, 10, 0.3),
    "dim 80": Heads(3, 1, 80, 0.1),
    "dim 256": Heads(2, 1, 256, 0.06),
    "window": Heads(4, 2, 64, 0.125, window=20),
    "window of one": Heads(2, 2, 32, 0.2, window=1),
    "cap": Heads(4, 2, 64, 0.4, cap=2),
    "window and cap": Heads(4, 2, 24, 0.5, window=33, cap=3),
    "latent": Heads(3, 1, 576, 0.04, keys_are_values=True),
    "small latent": Heads(4, 1, 28, 0.2, keys_are_values=True),
}
CACHES = {"f32": (True, False), "16 bits": (False, False), "q8": (False, True)}  # `exact` and `q8`
POOL = 24
# Each frame gives some sequences' numbers of rows. Prompts and single tokens mix, and shapes recur.
SCHEDULE = [
    {0: 45, 1: 3},
    {0: 1, 1: 30, 2: 1},
    {2: 1, 0: 1, 1: 1},
    {0: 1, 1: 1, 2: 1},
    {0: 34},
    {0: 1},
    {1: 1},
]


def frequencies(pairs, base=500):
    return tuple(base ** (-pair / pairs) for pair in range(pairs))


ROPES = {
    "plain": (GROUPED, Rotary(frequencies(32))),
    "scaled": (GROUPED, Rotary(frequencies(32), scale=1.3)),
    "partial": (GROUPED, Rotary(frequencies(6), scale=1.2)),
    "odd dim": (HEADS["odd dim"], Rotary(frequencies(5))),
    "any frequencies": (GROUPED, Rotary(tuple(noise(32).abs().clamp(max=1).tolist()))),
    "still pairs": (GROUPED, Rotary(tuple(f if i % 3 == 1 else 0 for i, f in enumerate(frequencies(32))))),
    "long": (GROUPED, Rotary(frequencies(24), 1.1, long_frequencies=frequencies(24, 9000), switch=32)),
    "growing queries": (GROUPED, Rotary(frequencies(32), query_growth=0.3, growth_period=16)),
    "borrowed": (replace(GROUPED, borrows_kv=True), Rotary(frequencies(32))),
    "latent": (HEADS["small latent"], Rotary(frequencies(4))),
}


def rotated(ops, exact, heads, rotary, *positions):
    frames = [[span(position, 1)] for position in positions]
    frames += [[span(0, 9), span(70, 3)], [span(5, 9, length=40), span(2, 3)], [span(0, 37)]]
    results = []
    for spans in frames:
        batch = Batch(tuple(spans))
        qkv = put_copy(ops, noise(batch.rows, heads.qkv_width), exact)
        results.append(get(ops, ops.rope(heads, rotary, batch)(qkv)))
    return results


@pytest.mark.parametrize("kind", ROPES)
def test_rope(backend, kind, exact):
    assert_conforms(backend, rotated, *ROPES[kind], 3, 31, 32, 0, exact=exact)


def test_rope_far_into_a_sequence(backend):
    """An angle of 8,000 radians has only three decimals in f32."""
    assert_conforms(backend, rotated, *ROPES["plain"], 8000, slack=20 if backend.device == "cpu" else 1)


def attend(ops, exact, heads, cache, spans, seed=0, sinks=None, size=1):
    batch = Batch(tuple(spans))
    qkv = put(ops, size * noise(batch.rows, heads.qkv_width, seed=seed), exact)
    return get(ops, ops.attention(heads, batch)(qkv, cache, sinks))


def used_cache(ops, exact, heads, q8=False, junk=30):
    """Returns a cache in which an earlier sequence has left its keys and values on every page."""
    cache = ops.new_cache(heads, POOL, exact, q8)
    attend(ops, exact, heads, cache, [span(0, PAGE_TOKENS, [page]) for page in range(POOL)], size=junk)
    return cache


def scheduled(window=0):
    """Yields each frame's spans, on shuffled pages. Pages before a window are listed as one that has junk."""
    junk, *pages = random.Random(0).sample(range(POOL), POOL)
    positions = [0, 0, 0]
    for counts in SCHEDULE:
        spans = []
        for slot, count in counts.items():
            own = pages[slot::3]
            if window:
                gone = pages_behind(positions[slot], window).start
                own[:gone] = [junk] * gone
            spans.append(span(positions[slot], count, own, slot=slot))
            positions[slot] += count
        yield spans


def attended(ops, exact, heads, q8, has_sinks=False, junk=30):
    cache = used_cache(ops, exact, heads, q8, junk)
    sinks = ops.constant(torch.linspace(-1, 4, heads.queries).numpy()) if has_sinks else None
    frames = enumerate(scheduled(heads.window))
    return [attend(ops, exact, heads, cache, spans, seed, sinks) for seed, spans in frames]


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("kind", HEADS)
def test_attention(backend, kind, cache):
    exact, q8 = CACHES[cache]
    assert_conforms(backend, attended, HEADS[kind], q8, exact=exact)


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("kind", ["grouped", "window and cap", "small latent"])
def test_sinks(backend, kind, cache):
    exact, q8 = CACHES[cache]
    assert_conforms(backend, attended, HEADS[kind], q8, True, exact=exact)


def test_q8_overrides_exact(backend):
    def in_q8(ops, _):
        return attended(ops, True, GROUPED, True)

    assert_conforms(backend, in_q8, exact=False)


@pytest.mark.parametrize("kind", ["grouped", "window"])
def test_nans_that_another_sequence_left_are_never_read(backend, kind, exact):
    assert_conforms(backend, attended, HEADS[kind], False, False, torch.nan, exact=exact)


def borrowed(ops, exact, heads, q8):
    """A later layer of the same frame reads the cache, and then a frame that writes nothing does."""
    cache = used_cache(ops, exact, heads, q8)
    borrowing = replace(heads, borrows_kv=True)
    results = []
    for seed, spans in enumerate(scheduled(heads.window)):
        batch = Batch(tuple(spans))
        qkv = put(ops, noise(batch.rows, heads.qkv_width, seed=seed), exact)
        queries = put(ops, noise(batch.rows, borrowing.qkv_width, seed=seed + 50), exact)
        own = ops.attention(heads, batch)(qkv, cache)
        later = ops.attention(borrowing, batch)(ops.add(own, queries), cache)
        results.append(get(ops, later))
    return [*results, attend(ops, exact, borrowing, cache, spans)]


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("kind", ["grouped", "window", "small latent"])
def test_borrowed_kv(backend, kind, cache):
    exact, q8 = CACHES[cache]
    assert_conforms(backend, borrowed, HEADS[kind], q8, exact=exact)


def long_sequence(ops, exact, heads, q8):
    """Decodes across 1,024 positions, where kernels and buckets change, beside a short sequence."""
    short, *pages = random.Random(1).sample(range(72), 72)
    cache = ops.new_cache(heads, 72, exact, q8)
    frames = [[span(0, 512, pages)], [span(512, 510, pages)]]
    frames += [[span(position, 1, pages)] for position in range(1022, 1026)]
    frames += [[span(0, 2, [short]), span(1026, 70, pages)], [span(1096, 1, pages), span(2, 1, [short])]]
    return [attend(ops, exact, heads, cache, spans, seed) for seed, spans in enumerate(frames)]


@pytest.mark.parametrize(("window", "cache"), [*((0, cache) for cache in CACHES), (300, "16 bits")])
def test_past_1024_positions(backend, window, cache):
    exact, q8 = CACHES[cache]
    assert_conforms(backend, long_sequence, Heads(2, 1, 64, 0.2, window), q8, exact=exact)


def rewritten(ops, exact):
    """Rejected draft tokens are written over, and two sequences share a prefix's page."""
    cache = used_cache(ops, exact, GROUPED)
    frames = [
        [span(0, 22, [7, 2])],
        [span(19, 1, [7, 2])],
        [span(20, 1, [7, 2]), span(16, 5, [7, 4])],
        [span(21, 1, [7, 4]), span(21, 5, [7, 2])],
    ]
    return [attend(ops, exact, GROUPED, cache, spans, seed) for seed, spans in enumerate(frames)]


def test_positions_are_written_over_and_pages_are_shared(backend, exact):
    assert_conforms(backend, rewritten, exact=exact)


@pytest.mark.parametrize("pages", [[4, 0, 1], [0, -1, 1], [0, 1, 4], [0, 1, -1], [0, 1, 2**30]])
def test_a_page_outside_the_cache_is_refused_and_the_backend_goes_on(backend, pages):
    ops = backend.ops
    cache = ops.new_cache(GROUPED, 4, True)
    attend(ops, True, GROUPED, cache, [span(0, 40, [2, 0, 1])])
    before = attend(ops, True, GROUPED, cache, [span(40, 1, [2, 0, 1])])
    with pytest.raises(ValueError, match="page"):
        attend(ops, True, GROUPED, cache, [span(40, 1, pages)])
    assert torch.equal(attend(ops, True, GROUPED, cache, [span(40, 1, [2, 0, 1])]), before)


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("kind", ["grouped", "odd dim", "small latent"])
def test_pages_move_between_pools_of_different_sizes(backend, kind, cache):
    ops = backend.ops
    heads = HEADS[kind]
    exact, q8 = CACHES[cache]
    old = ops.new_cache(heads, 5, exact, q8)
    new = used_cache(ops, exact, heads, q8)
    attend(ops, exact, heads, old, [span(0, 32, [4, 1])])
    for source, target in [(4, 2), (1, POOL - 1)]:
        backend.write_page(new, target, POOL, memoryview(backend.read_page(old, source, 5)))
    assert backend.read_page(new, 2, POOL) == backend.read_page(old, 4, 5)
    expected = attend(ops, exact, heads, old, [span(32, 8, [4, 1, 0])], seed=1)
    assert torch.equal(attend(ops, exact, heads, new, [span(32, 8, [2, POOL - 1, 3])], seed=1), expected)


def test_a_page_of_another_size_is_refused(backend):
    cache = used_cache(backend.ops, False, GROUPED)
    page = backend.read_page(cache, 0, POOL)
    wider = backend.read_page(used_cache(backend.ops, False, replace(GROUPED, kv=3)), 0, POOL)
    for data in (page[1:], page + b"\0", wider, b""):
        with pytest.raises(ValueError):
            backend.write_page(cache, 0, POOL, memoryview(data))
    assert backend.read_page(cache, 0, POOL) == page
