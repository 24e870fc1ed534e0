"""The limits on connections and uploads, against raw sockets."""

import asyncio
import contextlib
import gzip
import json

import aiohttp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster.api import middleware, server, upload
from cluster.budget.work import RequestBudget
from cluster.protocol.events import Text
from tests.support import costly
from tests.support.dialects import DONE, WHOLE, playing
from tests.support.waiting import until

CHAT = "/v1/chat/completions"
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture
def hurried(monkeypatch):
    monkeypatch.setattr(server, "SWEEPS_A_SECOND", 100)
    monkeypatch.setattr(server, "CROWDED_SILENT_SECONDS", 0.1)


@pytest.fixture
async def opened():
    """Opens a connection to the client's server, and sends some bytes."""
    writers = []

    async def connect(api, data=b""):
        reader, writer = await asyncio.open_connection(api.host, api.port)
        writers.append(writer)
        writer.write(data)
        return reader, writer

    yield connect
    for writer in writers:
        writer.transport.abort()


def post(body, length=None):
    return (
        f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(body)}\r\n\r\n".encode()
        + body
    )


@pytest.mark.parametrize("sent", [b"", b"GET /hea", post(b"{", 100), HEALTH + b"GET /hea"])
async def test_an_unfinished_request_times_out(hurried, opened, monkeypatch, sent):
    monkeypatch.setattr(server, "SILENT_SECONDS", 0.1)
    async with playing() as api:
        reader, writer = await opened(api, HEALTH if sent.startswith(HEALTH) else b"")
        if sent.startswith(HEALTH):
            await reader.readuntil(b"}")
        writer.write(sent.removeprefix(HEALTH))
        assert b" 408 " in await reader.read()


async def test_headers_that_trickle_time_out_too(hurried, opened, monkeypatch):
    monkeypatch.setattr(server, "SILENT_SECONDS", 0.2)
    async with playing() as api:
        _, writer = await opened(api, b"GET /health HTTP/1.1\r\nx: ")
        await until(lambda: api.server.http.connections)
        await until(lambda: not api.server.http.connections or writer.write(b"y"))
        assert not api.server.http.connections


async def test_a_long_answer_and_an_idle_connection_outlast_those_limits(hurried, opened, monkeypatch):
    monkeypatch.setattr(server, "SILENT_SECONDS", 0.5)
    async with playing() as api:
        go_on = asyncio.Event()
        api.player.events = [go_on, Text("Hi"), DONE]
        answer, _ = await opened(api, post(costly.encoded(WHOLE[CHAT])))
        idle, writer = await opened(api, HEALTH)
        await idle.readuntil(b"}")
        silent, _ = await opened(api)
        await silent.read()
        go_on.set()
        writer.write(HEALTH)
        assert b" 200 " in await answer.readline() and b" 200 " in await idle.readline()


async def test_headers_have_a_limit_in_all(opened):
    async with playing() as api:
        for count, status in ((7, b" 200 "), (9, b" 431 ")):
            headers = b"".join(b"x%d: %s\r\n" % (n, b"y" * 8000) for n in range(count))
            reader, _ = await opened(api, b"\r\n\r\n" + HEALTH[:-2] + headers + b"\r\n")
            assert status in await reader.readline()


async def test_a_refused_body_is_not_inflated(opened, monkeypatch):
    read = []
    monkeypatch.setattr(aiohttp.StreamReader, "readany", read.append)
    async with playing() as api:
        body = gzip.compress(bytes(50 << 20))
        request = (
            post(body)
            .replace(CHAT.encode(), b"/none", 1)
            .replace(b"Host", b"Content-Encoding: gzip\r\nHost", 1)
        )
        reader, _ = await opened(api, request)
        assert b" 404 " in await reader.read() and not read


async def test_a_client_that_never_reads_is_dropped(hurried, opened, monkeypatch):
    monkeypatch.setattr(server, "UNREAD_SECONDS", 0.1)
    with contextlib.closing(RequestBudget(64 << 20)) as budget:
        async with playing(budget=budget) as api:
            api.player.events = [Text("a" * (1 << 20))] * 20 + [DONE]
            for stream in (False, True):
                api.player.closed.clear()
                await opened(api, post(costly.encoded(WHOLE[CHAT] | {"stream": stream})))
                await api.player.closed.wait()
                await until(lambda: not api.server.http.connections and not budget.memory.used)
            assert len(api.player.requests) == 2


async def test_at_the_limit_silent_connections_give_way_and_answers_do_not(hurried, opened):
    async with playing(connections=4) as api:
        go_on = asyncio.Event()
        api.player.events = [go_on, Text("Hi"), DONE]
        answer, _ = await opened(api, post(costly.encoded(WHOLE[CHAT])))
        for _ in range(10):
            await opened(api)
        response = await api.get("/health")
        assert response.status == 200 and len(api.server.http.connections) <= 4
        go_on.set()
        assert b" 200 " in await answer.readline()


async def test_more_requests_than_connections_are_all_answered():
    async with playing(connections=4) as api:
        go_on = asyncio.Event()
        api.player.events = [go_on, Text("Hi"), DONE]
        posts = asyncio.gather(*(api.post(CHAT, json=WHOLE[CHAT]) for _ in range(20)))
        await until(lambda: len(api.player.requests) == 4)
        go_on.set()
        assert [response.status for response in await posts] == [200] * 20


async def test_unfinished_uploads_take_no_place_and_give_up_their_memory(opened, monkeypatch):
    monkeypatch.setattr(middleware, "MAX_POSTS", 2)
    with contextlib.closing(RequestBudget(32 << 20)) as budget:
        async with playing(budget=budget) as api:
            stalled = [await opened(api, post(bytes(6 << 20), 15 << 20)) for _ in range(4)]
            await until(lambda: budget.memory.used == 24 << 20)
            large = {"messages": [{"role": "user", "content": "a" * 700_000}]}
            assert (await api.post(CHAT, json=large)).status == 200
            replies = [asyncio.ensure_future(reader.readuntil(b"}}")) for reader, _ in stalled]
            (preempted,), waiting = await asyncio.wait(replies, return_when=asyncio.FIRST_COMPLETED)
            assert b" 429 " in preempted.result() and b"needed its memory" in preempted.result()
            assert budget.memory.used == 18 << 20
            for reply in waiting:
                reply.cancel()


@pytest.mark.parametrize(
    ("item", "count", "words"),
    [(b"[]", 250_000, "arrays and objects"), (b'""', 1_000_000, "strings"), (b"1", 2_500_000, "values")],
)
async def test_a_body_of_too_many_values_is_refused_unparsed(item, count, words, monkeypatch):
    monkeypatch.setattr("cluster.api.body.from_json", None)
    async with playing() as api:
        body = gzip.compress(b'{"a":[' + b",".join([item] * count) + b"]}", 1)
        response = await api.post(CHAT, data=body, headers={"Content-Encoding": "gzip"})
        assert response.status == 400 and f"JSON {words}, and the limit is {count:,}" in await response.text()


TEXTS = st.text('\\"[]{},:u é🦙')
VALUES = st.recursive(
    TEXTS | st.integers() | st.none(), lambda each: st.lists(each) | st.dictionaries(TEXTS, each)
)


@given(VALUES, st.booleans())
def test_punctuation_inside_strings_is_not_counted(value, ensure_ascii):
    def blank(value):
        if isinstance(value, dict):
            return {str(number): blank(child) for number, child in enumerate(value.values())}
        return [blank(child) for child in value] if isinstance(value, list) else 0

    def beyond_its_bytes(value):
        data = json.dumps(value, ensure_ascii=ensure_ascii).encode()
        return upload.parsed_bytes(data) - upload.PER_BYTE * len(data)

    assert beyond_its_bytes(value) == beyond_its_bytes(blank(value))


@given(st.binary())
def test_any_bytes_can_be_counted(data):
    assert upload.parsed_bytes(data) >= len(data)
