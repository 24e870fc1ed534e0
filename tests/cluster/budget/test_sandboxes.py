import asyncio
import contextlib
import gc
import threading

import psutil
import pytest

from cluster.budget import work
from cluster.budget.lane import Lane
from cluster.budget.sandbox import OverBudget
from cluster.budget.work import QUICK_BYTES, RequestBudget
from cluster.protocol.errors import ContextExceeded, TooLarge, Unavailable
from tests.support import sandboxed
from tests.support.sandboxed import Counted
from tests.support.waiting import until

LARGE = bytes(QUICK_BYTES)


@pytest.fixture
def budget():
    with contextlib.closing(RequestBudget(256 << 20)) as budget:
        yield budget


async def spinning(budget, mark, *padding):
    task = asyncio.create_task(budget.in_sandbox(sandboxed.spin, Counted(), mark, *padding))
    await until(lambda: mark.exists() and mark.read_text())
    return task, int(mark.read_text())


async def test_a_resident_is_sent_once_and_dropped_with_its_original(budget):
    first, second = Counted(), Counted()
    calls = [
        await budget.in_sandbox(sandboxed.count, each, warm_up=sandboxed.warm)
        for each in (first, second, first)
    ]
    assert [call[1:] for call in calls] == [(1, 1), (1, 1), (1, 2)]
    assert await budget.in_sandbox(sandboxed.residents, first, warm_up=sandboxed.warm) == 2
    del second
    gc.collect()
    assert await budget.in_sandbox(sandboxed.residents, first, warm_up=sandboxed.warm) == 1


async def test_a_sandbox_imports_no_tensor_library(budget):
    assert not {"torch", "numpy", "aiohttp", "grpc"} & await budget.in_sandbox(sandboxed.modules, Counted())


@pytest.mark.parametrize(
    ("function", "words"),
    [(sandboxed.spin, "of processor time"), (sandboxed.hoard, "MiB of memory"), (sandboxed.abort, "crashed")],
)
async def test_work_over_its_budget_is_ended_and_the_next_is_served(budget, function, words, monkeypatch):
    monkeypatch.setattr(work, "LEAST_SECONDS", 0.2 if function is sandboxed.spin else 60)
    counted = Counted()
    process, *_ = await budget.in_sandbox(sandboxed.count, counted)
    with pytest.raises(OverBudget, match=words):
        await budget.in_sandbox(function, counted)
    assert not psutil.pid_exists(process) and budget.memory.used == 0
    assert (await budget.in_sandbox(sandboxed.count, counted))[2] == 1


async def test_waiting_for_a_core_costs_nothing(budget, monkeypatch):
    monkeypatch.setattr(work, "LEAST_SECONDS", 0.1)
    assert await budget.in_sandbox(sandboxed.sleep, Counted(), 0.3) == "rested"


async def test_errors_come_back_whole_and_cost_no_process(budget):
    counted = Counted()
    process, *_ = await budget.in_sandbox(sandboxed.count, counted)
    with pytest.raises(ContextExceeded, match="too long") as caught:
        await budget.in_sandbox(sandboxed.refuse, counted)
    assert (caught.value.param, caught.value.tokens, caught.value.limit) == ("prompt", 9, 8)
    with pytest.raises(RuntimeError, match="KeyError: 'a bug'"):
        await budget.in_sandbox(sandboxed.fail, counted)
    assert (await budget.in_sandbox(sandboxed.count, counted))[0] == process


async def test_slow_work_holds_up_no_ordinary_work_and_ends_when_its_caller_leaves(
    budget, tmp_path, monkeypatch
):
    monkeypatch.setattr(work, "LEAST_SECONDS", 600)
    monkeypatch.setattr(work, "MOST_SECONDS", 600)
    running = [await spinning(budget, tmp_path / name, LARGE) for name in "ab"]
    queued = asyncio.create_task(budget.in_sandbox(sandboxed.spin, Counted(), tmp_path / "c", LARGE))
    assert (await budget.in_sandbox(sandboxed.count, Counted()))[2] == 1
    queued.cancel()
    for task, _ in running:
        task.cancel()
    await until(lambda: not any(psutil.pid_exists(process) for _, process in running))
    await budget.in_sandbox(sandboxed.count, Counted(), LARGE)
    assert not (tmp_path / "c").exists()


async def test_a_sandbox_that_has_grown_or_died_is_replaced(budget):
    counted = Counted()
    assert not psutil.pid_exists(await budget.in_sandbox(sandboxed.leak, counted))
    process = psutil.Process((await budget.in_sandbox(sandboxed.count, counted))[0])
    process.kill()
    await until(lambda: process.status() == psutil.STATUS_ZOMBIE)
    assert (await budget.in_sandbox(sandboxed.count, counted))[2] == 1


async def test_closing_leaves_no_process(budget, tmp_path):
    task, process = await spinning(budget, tmp_path / "mark")
    budget.close()
    assert not psutil.pid_exists(process)
    with pytest.raises(OverBudget):
        await task


async def test_a_result_is_charged_before_it_is_unpickled(budget):
    with budget.memory.reservation() as reservation:
        assert len(await budget.in_sandbox(sandboxed.tokens, Counted(), 10_000)) == 10_000
        assert 36 * 10_000 < reservation.size < 50 * 10_000
        reservation.grow((190 << 20) - reservation.size)
        with pytest.raises(TooLarge):
            await budget.in_sandbox(sandboxed.tokens, Counted(), 60_000)


async def test_a_process_that_cannot_start_is_a_503(budget, monkeypatch):
    monkeypatch.setattr("sys.executable", "/no/such/python")
    with pytest.raises(Unavailable, match="can't start a process"):
        await budget.in_sandbox(sandboxed.count, Counted())


def test_small_work_passes_large_work_but_not_for_ever(monkeypatch):
    now = [0]
    monkeypatch.setattr("cluster.budget.lane.monotonic", lambda: now[0])
    lane, busy, order = Lane("test", 1), threading.Event(), []
    lane.submit(0, busy.wait)
    futures = []
    for now[0], size, name in [(1, 1_000_000, "large"), (2, 100, "small"), (120, 100, "late")]:
        futures.append(lane.submit(size, lambda name=name: order.append(name)))
    busy.set()
    for future in futures:
        future.result()
    assert order == ["small", "large", "late"]
