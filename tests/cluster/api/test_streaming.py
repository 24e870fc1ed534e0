"""How chunks reach the socket."""

import asyncio
import json

import pytest
from aiohttp.http import StreamWriter
from hypothesis import given
from hypothesis import strategies as st

from cluster.api import reply
from cluster.api.encoding import HOLE, dumps, template
from cluster.protocol.errors import Unavailable
from cluster.protocol.events import Reasoning, Routing, Text
from tests.support.dialects import DONE, STREAMED, Player, objects, playing

CHAT = "/v1/chat/completions"


@pytest.fixture
async def api():
    async with playing() as client:
        yield client


@pytest.fixture
def writes(monkeypatch):
    """All that is written in bodies, by the server or by the client."""
    written = []
    write = StreamWriter.write

    def recorded(self, data, **options):
        written.append(bytes(data))
        return write(self, data, **options)

    monkeypatch.setattr(StreamWriter, "write", recorded)
    return written


@given(st.text('%s{}\\"é'), st.lists(st.text() | st.integers() | st.booleans(), max_size=3))
def test_a_filled_template_is_the_json_of_the_whole(fixed, values):
    fill = template(dumps({"fixed": fixed, "values": [HOLE] * len(values)}))
    assert fill(*values) == json.dumps({"fixed": fixed, "values": values}, separators=(",", ":"))


@pytest.mark.parametrize("path", STREAMED)
async def test_queued_tokens_share_a_write_and_a_lone_one_waits_for_no_other(api, writes, path):
    more = asyncio.Event()
    api.player.events = [Text("alone"), more, Text("one"), Text("two"), Text("three"), DONE]
    response = await api.post(path, json=STREAMED[path])
    await response.content.readuntil(b'"alone"')
    more.set()
    await response.read()
    burst = next(data for data in writes if b'"one"' in data)
    assert b'"three"' in burst and b"alone" not in burst


async def test_a_client_that_does_not_read_holds_the_answer_back(api, writes):
    count = 2000
    text = "x" * (1 << 15)
    api.player.events = [*[Text(text)] * count, DONE]
    response = await api.post(CHAT, json=STREAMED[CHAT])
    for _ in range(2 * count):
        await asyncio.sleep(0)
    assert not api.player.closed.is_set() and sum(map(len, writes)) < count * len(text) / 2
    assert (await response.read()).count(b"x" * len(text)) == count


async def test_an_error_reaches_a_client_that_is_behind(api):
    failing = asyncio.Event()

    async def fail():
        await failing.wait()
        raise Unavailable("gone")
        yield

    async def answer(request):
        answers = await Player.answer(api.player, request)
        answers.streams.append(fail())
        return answers

    api.player.answer = answer
    api.player.events = [Text("x" * (1 << 15))] * 2000
    response = await api.post(CHAT, json=STREAMED[CHAT])
    for _ in range(4000):
        await asyncio.sleep(0)
    failing.set()
    await api.player.closed.wait()
    assert objects(await response.text())[-1]["error"]["message"] == "gone"


async def test_a_failed_write_stops_the_work(api, monkeypatch):
    write = StreamWriter.write

    async def failing(self, data, **options):
        if b"lost" in bytes(data):
            raise ConnectionResetError
        await write(self, data, **options)

    monkeypatch.setattr(StreamWriter, "write", failing)
    monkeypatch.setattr(reply, "KEEP_ALIVE_SECONDS", 0.001)
    api.player.events = [Text("lost"), asyncio.Event()]
    async with api.post(CHAT, json=STREAMED[CHAT]):
        assert await asyncio.wait_for(api.player.closed.wait(), 60)


async def test_reasoning_that_is_held_back_counts_as_silence(api, monkeypatch):
    monkeypatch.setattr(reply, "KEEP_ALIVE_SECONDS", 0.001)
    api.player.events = [Reasoning("hidden"), asyncio.Event()]
    async with api.post("/v1/messages", json=STREAMED["/v1/messages"]) as response:
        assert b"hidden" not in await response.content.readuntil(b"event: ping")


async def test_each_sample_keeps_its_own_index_and_an_error_comes_last(api):
    api.player.events = [Text("a"), Text("b"), Reasoning("c"), Unavailable("gone")]
    response = await api.post(CHAT, json=STREAMED[CHAT] | {"n": 3})
    *chunks, last = objects(await response.text())
    choices = [chunk["choices"][0] for chunk in chunks]
    for index in range(3):
        deltas = [choice["delta"] for choice in choices if choice["index"] == index]
        assert deltas == [{"role": "assistant", "content": "a"}, {"content": "b"}, {"reasoning_content": "c"}]
    assert last["error"]["message"] == "gone"


@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/api/chat", "/v1/generate_stream"])
async def test_a_routed_streams_duration_is_current_in_every_chunk(api, monkeypatch, path):
    clock = iter(range(1, 1000))
    monkeypatch.setattr("cluster.api.exchange.Exchange.seconds", property(lambda _: next(clock)))
    api.player.routing = Routing((("code", 1.0),), 0.125)
    api.player.events = [Text("a"), Text("b"), Text("c"), DONE]
    response = await api.post(path, json=STREAMED[path])
    durations = [chunk["duration"] for chunk in objects(await response.text())]
    assert len(durations) == 4 and durations == sorted(set(durations))
