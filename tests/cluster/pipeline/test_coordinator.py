from dataclasses import replace
from types import SimpleNamespace

from cluster.pipeline import coordinator
from tests.support.states import model, offered
from topology.placement import place
from topology.reconcile import Deploy


def test_a_gain_must_last_30_s_without_a_break(monkeypatch):
    now = [0]
    monkeypatch.setattr(coordinator, "time", SimpleNamespace(monotonic=lambda: now[0]))
    subject, old = coordinator.Coordinator(None, {}), place(offered(2000), model())
    gain = Deploy(place(offered(2000, 2000), model()), old, held=True)

    def waited(step, at):
        now[0] = at
        return subject._waited(model(), step)

    assert [waited(gain, 0), waited(gain, 29), waited(None, 29.5), waited(gain, 31)] == [-30, -1, 0, -30]
    assert waited(gain, 62) == 1
    assert waited(replace(gain, replaces=replace(old, id="next")), 63) == -30
    assert waited(replace(gain, held=False), 64) == 0
