import asyncio
import time
from dataclasses import replace
from unittest.mock import AsyncMock, Mock

from cluster.control import coordinator
from cluster.control.catalog import Catalog
from cluster.peers.roster import Roster
from cluster.tasks import stop_all
from tests.support.states import model
from topology.state import Device, LoadOptions, PeerLink


async def test_a_node_that_waited_long_for_a_model_still_plans_with_the_node_that_brings_it(monkeypatch):
    async def look():
        for _ in range(2):  # the second look begins only once the first has ended
            looked.clear()
            await looked.wait()

    def snapshot():
        own = replace(roster.membership(), devices=(Device("cpu", 4 << 30),), models=catalog.model_records())
        return [own, *roster.peers()]

    now = [0.0]
    looked = asyncio.Event()
    host = AsyncMock()
    clock = Mock(wraps=time, monotonic=lambda: now[0], thread_time=lambda: 0)
    monkeypatch.setattr(coordinator, "time", clock)
    monkeypatch.setattr("cluster.peers.roster.time", clock)
    monkeypatch.setattr(coordinator, "wait_at_most", AsyncMock(side_effect=lambda *_: looked.set()))
    roster = Roster("a", "a")
    catalog = Catalog(roster.announce)
    running = asyncio.create_task(
        coordinator.Coordinator(roster, catalog, snapshot, lambda node: host, {}).run()
    )
    now[0] = 100
    await look()
    newcomer = replace(
        snapshot()[0], id="b", name="b", follows="b", models=(model(ask=LoadOptions(placement="memory")),)
    )
    roster.join(newcomer, "address")
    catalog.hear(newcomer)
    await look()
    assert not host.reserve.called

    now[0] += 3
    roster.update(replace(newcomer, serial=10**6, follows="a", peers=(PeerLink("a", ()),)))
    await look()
    await stop_all([running])
    assert len(host.reserve.call_args.args[0].stages) == 2
