"""The head's bookkeeping for frames that load stored pages."""

from cluster.ring.kv_cache import PrefixCache
from cluster.ring.lasting.loads import PageLoads, Restore
from engines.kv_pools import KvPools, StateKind

KEYS = [bytes([number]) for number in range(60)]


def begin(cache, running):
    outcomes = []
    loads = PageLoads(cache)
    loads.add(Restore([(StateKind.PAGED, key) for key in KEYS], outcomes.append))
    loads.begin(running)
    return loads, outcomes


def test_only_what_memory_lacks_is_loaded_and_only_what_every_stage_loaded_is_cached():
    cache = PrefixCache(KvPools(60))
    pool = cache.pools[StateKind.PAGED]
    for key in KEYS[:10]:
        pool.publish(pool.take(), key)
    pool.release_all()
    loads, outcomes = begin(cache, running=0)
    frames = [loads.next_frame(), loads.next_frame()]
    assert [load.key for frame in frames for load in frame] == KEYS[10:] and not loads.has_unsent
    loads.record(not_loaded=())
    assert not outcomes
    loads.record(not_loaded=(3,))
    assert (outcomes, len(pool.find(KEYS)), pool.idle, pool.used) == ([True], 45, 59, 0)


def test_a_pool_without_room_is_left_as_it_was():
    cache = PrefixCache(KvPools(62))
    loads, outcomes = begin(cache, running=3)
    assert (outcomes, loads.has_unsent, cache.pools[StateKind.PAGED].available) == ([False], False, 62)


def test_a_key_is_loaded_into_the_page_that_some_layers_still_hold_it_in():
    kept = {59 - place: key for place, key in enumerate(KEYS[5:], 5)}
    cache = PrefixCache(KvPools(60), kept | {0: b"another", 99: KEYS[0], 58: KEYS[5]})
    loads, _ = begin(cache, running=0)
    pages = [load.page for load in (*loads.next_frame(), *loads.next_frame())]
    assert pages[5:59] == list(range(54, 0, -1))
    assert sorted(pages) == list(range(60))


def test_pages_that_some_layers_still_hold_are_taken_last():
    pool = PrefixCache(KvPools(4), {2: KEYS[0], 0: KEYS[1]}).pools[StateKind.PAGED]
    assert pool.available == 4 and KEYS[0] not in pool
    assert [pool.take() for _ in range(4)] == [1, 3, 2, 0]
