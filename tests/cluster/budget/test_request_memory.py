import contextlib
import random

import pytest

from cluster.budget.memory import SMALL_BYTES, RequestMemory, bound_for, charge
from cluster.protocol.errors import Busy, TooLarge

MIB = 1 << 20


def test_the_bound_follows_the_machine():
    assert [bound_for(gib << 30) >> 20 for gib in (2, 8, 64)] == [512, 512, 4096]


def test_large_requests_leave_room_for_small_ones():
    memory = RequestMemory(64 * MIB)
    with memory.reservation() as first, memory.reservation() as second:
        with pytest.raises(TooLarge, match="48 MiB"):
            first.grow(49 * MIB)
        first.grow(48 * MIB)
        charge(SMALL_BYTES)
        with pytest.raises(Busy, match="64 MiB"):
            charge(1)
        assert second.size == SMALL_BYTES
    charge(1 << 40)  # the node's own work isn't counted
    assert memory.used == 0


def test_only_as_many_uploads_give_way_as_must():
    memory = RequestMemory(64 * MIB)
    preempted = []
    with contextlib.ExitStack() as stack:
        for size in (1, 20, 10, 15):
            upload = stack.enter_context(memory.reservation())
            upload.grow(size * MIB)
            upload.on_preempted = lambda size=size: preempted.append(size)
        stack.enter_context(memory.reservation()).grow(25 * MIB)
        assert preempted == [20, 15]
        with pytest.raises(Busy):  # even all of them would not make room, so none is disturbed
            stack.enter_context(memory.reservation()).grow(24 * MIB)
        assert preempted == [20, 15]


@pytest.mark.parametrize("seed", range(20))
def test_the_total_never_passes_the_bound(seed):
    rng = random.Random(seed)
    memory = RequestMemory(64 * MIB)
    with contextlib.ExitStack() as stack:
        reservations = [stack.enter_context(memory.reservation()) for _ in range(40)]
        for _ in range(300):
            reservation = rng.choice(reservations)
            reservation.on_preempted = rng.choice([None, lambda: None])
            with contextlib.suppress(Busy, TooLarge):
                reservation.grow(int(2 ** rng.uniform(10, 25)))
            assert memory.used == sum(each.size for each in reservations) <= 64 * MIB
            assert sum(each.size for each in reservations if each.size > SMALL_BYTES) <= 48 * MIB
    assert memory.used == 0
