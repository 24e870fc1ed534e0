import asyncio
import socket

import pytest

from cluster.tasks import accept, before_each_wait, run_all, run_now


async def test_the_hook_runs_only_when_the_coroutine_has_to_wait():
    queue = asyncio.Queue()
    seen = []

    async def consume():
        for _ in range(4):
            seen.append(await queue.get())
        return "result"

    async def hooked():
        return await before_each_wait(consume(), lambda: seen.append("wait"))

    for item in (1, 2, 3):
        queue.put_nowait(item)
    task = asyncio.create_task(hooked())
    await asyncio.sleep(0)
    queue.put_nowait(4)
    assert await task == "result"
    assert seen == [1, 2, 3, "wait", 4]


async def test_a_hooked_coroutine_handles_its_own_timeouts_and_errors():
    async def patient():
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0):
                await asyncio.Event().wait()
        await asyncio.sleep(0)
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        await before_each_wait(patient(), lambda: None)


async def test_one_failure_stops_the_rest_before_it_is_raised():
    stopped = []

    async def endless():
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            stopped.append(True)

    async def failing():
        raise KeyError("mine")

    with pytest.raises(KeyError):
        await run_all([endless(), failing(), endless()])
    assert stopped == [True, True]


async def test_running_now_refuses_a_coroutine_that_waits():
    with pytest.raises(RuntimeError, match="had to wait"):
        run_now(asyncio.sleep(0))


@pytest.mark.parametrize("turns", range(3))
async def test_an_accept_that_is_cancelled_as_a_client_arrives_logs_nothing_and_closes_it(turns, caplog):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        waiting = asyncio.create_task(accept(listener))
        await asyncio.sleep(0.01)
        with socket.create_connection(listener.getsockname(), timeout=30) as client:
            for _ in range(turns):
                await asyncio.sleep(0)
            waiting.cancel()
            with pytest.raises(asyncio.CancelledError):
                await waiting
            assert client.recv(1) == b""
    assert not caplog.records
