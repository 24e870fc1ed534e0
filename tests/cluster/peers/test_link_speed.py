"""What the higher end of a link finds, behind a stand-in for the group port."""

import asyncio
from dataclasses import replace
from unittest.mock import AsyncMock, MagicMock, Mock

import pytest

from cluster.peers.link_speed import KNOCK, LinkMeter
from cluster.protocol.errors import Interrupted
from cluster.tasks import Signal
from tests.support.states import nodes
from topology.state import LinkSpeed, PeerLink


@pytest.mark.parametrize("is_blocked", [False, True])
async def test_the_higher_node_only_connects_and_only_after_the_timing(is_blocked):
    lower, higher = (replace(node, group_port=1) for node in nodes(100, 100))
    timed = replace(lower, peers=(PeerLink(higher.id, (), speed=LinkSpeed(0.001, 1e9)),))
    published = asyncio.Queue()
    roster = Mock(id=higher.id, changed=Signal(), set_link_speed=lambda _, speed: published.put_nowait(speed))
    roster.peers.return_value = [lower]
    port = MagicMock(call=AsyncMock(side_effect=[Interrupted("no route") if is_blocked else Mock()]))
    meter = asyncio.create_task(LinkMeter(roster, port, lambda: higher).run())
    try:
        await asyncio.sleep(0)
        assert roster.peers.called and not port.call.called
        roster.peers.return_value = [timed]
        roster.changed.fire()
        assert await asyncio.wait_for(published.get(), 60) == LinkSpeed(blocked=is_blocked)
        assert KNOCK in port.call.call_args.args
    finally:
        meter.cancel()
