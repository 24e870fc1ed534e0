from dataclasses import replace

from tests.support.states import model, nodes
from topology.idling import idle_seconds_allowed
from topology.reconcile import target


def test_the_shortest_idle_time_on_any_replica_holds():
    states = [
        replace(node, idle_unload=seconds)
        for node, seconds in zip(nodes(4000, 4000, 4000), (0, 60, 5), strict=True)
    ]
    plans = [target([node], model(), None) for node in states[:2]]
    assert idle_seconds_allowed(states, model(), plans[:1]) == 0
    assert idle_seconds_allowed(states, model(), plans) == 60
