"""What the writer asks of an heir and sends to it."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from cluster.kv_store import KvStore
from cluster.ring.lasting import writer as writer_module
from cluster.ring.lasting.pacing import LEAST_BYTES, MOST_BYTES, next_limit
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
    writer.exchange.put.assert_called_once_with("b", "m", KEYS[0], {1: b"one", 2: b"two"})
    assert not writer.exchange.find.called


async def test_of_older_pages_only_what_the_heir_lacks_is_read_and_sent(writer):
    exchange = writer.exchange
    for key in KEYS:
        exchange.store.write("m", key, RECORDS)
    exchange.find.return_value = [0b110, 0b111, 0b010]
    writer.replicate(PLAN, dict.fromkeys(KEYS, 0b111))
    await until(lambda: exchange.put.called)
    exchange.put.assert_called_once_with("b", "m", KEYS[2], {2: b"two"})
    assert (exchange.find.call_count, exchange.on_thread.call_count) == (1, 1)


@pytest.mark.parametrize(
    ("bits_per_second", "expected"), [(1e7, LEAST_BYTES), (1e8, 1 << 19), (1e10, MOST_BYTES)]
)
@pytest.mark.parametrize("limit", [LEAST_BYTES, MOST_BYTES])
def test_messages_settle_at_a_size_that_holds_the_link_only_briefly(limit, bits_per_second, expected):
    for _ in range(10):
        limit = next_limit(limit, limit, 8 * limit / bits_per_second)
    assert limit == pytest.approx(expected, rel=0.2)


def test_small_messages_raise_no_limit():
    assert next_limit(LEAST_BYTES, 1000, 1e-6) == LEAST_BYTES


async def test_no_kv_is_handed_over_to_a_plan_with_groups():
    exchange = Mock()
    await KvWriter(exchange, list).hand_over(Mock(has_groups=True))
    assert not exchange.mock_calls
