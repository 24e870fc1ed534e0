from unittest.mock import Mock

from cluster.ring.lasting.writer import KvWriter


async def test_no_kv_is_handed_over_to_a_plan_with_groups():
    exchange = Mock()
    await KvWriter(exchange, list).hand_over(Mock(has_groups=True))
    assert not exchange.mock_calls
