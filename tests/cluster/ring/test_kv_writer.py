"""What the writer asks of an heir and sends to it."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from cluster.kv_store import KvStore
from cluster.protocol.frame import Frame, FrameSpan
from cluster.ring.lasting import writer as writer_module
from cluster.ring.lasting.pacing import BESIDE_ANSWERS, BESIDE_PROMPTS
from cluster.ring.lasting.writer import KvWriter
from tests.support.peers import until

PLAN = SimpleNamespace(model=SimpleNamespace(name="m"))
KEYS = [bytes([number]) * 20 for number in range(3)]
RECORDS = {0: b"zero", 1: b"one", 2: b"two"}


@pytest.fixture
async def writer(tmp_path, monkeypatch):
    """Its heir would inherit layers 1 and 2."""
    monkeypatch.setattr(writer_module, "heirs", lambda *_: [SimpleNamespace(node="b", layers=range(1, 3))])
    exchange = AsyncMock(store=KvStore(tmp_path, None))
    exchange.on_thread.side_effect = asyncio.to_thread
    writer = KvWriter(exchange, lambda: [SimpleNamespace(id=name, protocol=2) for name in "ab"])
    running = asyncio.create_task(writer.run())
    yield writer
    running.cancel()
    writer.close()


async def test_a_new_page_is_sent_without_a_question(writer):
    writer.write(PLAN, KEYS[0], RECORDS)
    await until(lambda: writer.exchange.put.called)
    writer.exchange.put.assert_called_once_with("b", "m", [(KEYS[0], {1: b"one", 2: b"two"})])
    assert not writer.exchange.find.called


async def test_of_older_pages_only_what_the_heir_lacks_is_read_and_sent(writer):
    exchange = writer.exchange
    for key in KEYS:
        exchange.store.write("m", key, RECORDS)
    exchange.find.return_value = [0b110, 0b111, 0b010]
    writer.replicate(PLAN, dict.fromkeys(KEYS, 0b111))
    await until(lambda: exchange.put.called)
    exchange.put.assert_called_once_with("b", "m", [(KEYS[2], {2: b"two"})])
    assert exchange.find.call_count == 1


async def test_the_pages_that_wait_share_a_message(writer):
    for key in KEYS:
        writer.exchange.store.write("m", key, RECORDS)
    writer.replicate(PLAN, dict.fromkeys(KEYS, 0b111), is_new=True)
    await until(lambda: writer.exchange.put.called)
    writer.exchange.put.assert_called_once_with("b", "m", [(key, {1: b"one", 2: b"two"}) for key in KEYS])


async def test_copies_give_more_way_to_an_answer_than_to_a_prompt(writer, monkeypatch):
    def pace_after(position, rows, now):
        monkeypatch.setattr(writer_module, "time", SimpleNamespace(monotonic=lambda: now))
        writer.note_frame(Frame("", 1, (FrameSpan(0, position, rows, 0, (), 0, prompt=100),)))
        return writer.pace

    assert pace_after(68, 32, now=0) is BESIDE_PROMPTS
    assert pace_after(100, 1, now=5) is BESIDE_ANSWERS
    assert pace_after(0, 32, now=5.5) is BESIDE_ANSWERS
    assert pace_after(32, 32, now=7) is BESIDE_PROMPTS


@pytest.mark.parametrize(
    ("seconds", "arrives", "counts"),
    [(0.01, True, [1, 15]), (5, True, [1] * 16), (0.01, False, [1] * 16)],
)
async def test_messages_grow_once_the_link_has_proved_fast(writer, monkeypatch, seconds, arrives, counts):
    def put(*_):
        clock.now += seconds
        return arrives

    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(writer_module, "time", clock)
    monkeypatch.setattr(writer_module, "heirs", lambda *_: [SimpleNamespace(node="b", layers=range(8))])
    writer.exchange.put.side_effect = put
    for key in KEYS[:2]:
        writer.exchange.store.write("m", key, dict.fromkeys(range(8), bytes(200_000)))
    writer.replicate(PLAN, dict.fromkeys(KEYS[:2], 0xFF), is_new=True)
    await until(lambda: writer.exchange.put.call_count >= len(counts))
    messages = [call.args[2] for call in writer.exchange.put.call_args_list]
    assert [sum(len(item.records) for item in items) for items in messages] == counts


async def test_no_kv_is_handed_over_to_a_plan_with_groups():
    exchange = Mock()
    await KvWriter(exchange, list).hand_over(Mock(has_groups=True))
    assert not exchange.mock_calls
