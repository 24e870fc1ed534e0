"""Another program loads the cores on and off. The real readings, planner and holds must move nothing."""

import random
from dataclasses import replace

import pytest

from tests.support.states import model, nodes, running, speed, stocked, timed
from topology.holds import NEW_SECONDS, Holds
from topology.readings import Readings
from topology.reconcile import target
from topology.replicas import next_steps
from topology.state import StoredLayers

TICK = 5


class Machine:
    """Three nodes with every layer on disk and a cold cache. The plan is older than the last node."""

    def __init__(self, speeds, seed=0, budgets=(2000, 2000, 2000)):
        self.budgets = budgets
        self.rng = random.Random(seed)
        self.speeds = list(speeds)
        self.readings = [Readings() for _ in speeds]
        self.due = [0.0] * len(speeds)
        self.now = 0
        self.holds = Holds()
        self.moves = []
        self._measure(noisy=False)
        self.plan = replace(target(self._states(0.0005)[:-1], model(), None), id="first")

    def run(self, seconds, noisy=False):
        """Every node measures as often as it may, as if its figure were always in doubt."""
        round_trip = self.rng.uniform(0.0005, 0.02) if noisy else 0.0005
        seen = None
        for _ in range(seconds // TICK):
            self.now += TICK
            self._measure(noisy)
            group = running(self._states(round_trip), self.plan)
            if group != seen:
                steps = next_steps(group, model())
                seen = group
            self.holds.observe(group, self.now)
            for step, waited in zip(steps, self.holds.overdue("m", steps, self.now), strict=True):
                if waited >= 0:
                    self.moves.append((self.now, step.cause))
                    self.plan = replace(step.plan, id=str(self.now))

    def _measure(self, noisy):
        for index, readings in enumerate(self.readings):
            if self.now >= self.due[index]:
                share = self.rng.uniform(0.2, 1) if noisy else self.rng.uniform(0.95, 1)
                readings.add(speed(share * self.speeds[index]), self.now)
                self.due[index] = self.now + min(readings.wait, 60) * self.rng.uniform(0.7, 1.3)

    def _states(self, round_trip):
        figures = [readings.speed.q4 / 1e9 for readings in self.readings]
        return stocked(timed(nodes(*self.budgets), figures, lambda one, other: round_trip))


@pytest.mark.parametrize("seed", range(12))
def test_half_an_hour_of_noise_moves_no_model(seed):
    rng = random.Random(seed)
    machine = Machine([30, rng.choice([30, 24]), rng.choice([30, 20, 12])], seed)
    machine.run(NEW_SECONDS + 60)
    machine.moves.clear()
    while machine.now < 2000:
        machine.run(rng.randint(5, 60), noisy=True)
        machine.run(rng.randint(5, 60))
    assert machine.moves == []


def test_an_equal_newcomer_is_taken_in_after_half_a_minute():
    machine = Machine([10, 10, 10], budgets=(900, 900, 900))
    machine.run(60)
    assert machine.moves == [(35, "this plan is at least a fifth faster, with a device that has joined")]


def test_a_node_that_stays_slow_loses_its_layers_to_one_that_was_left_out_but_not_as_to_a_newcomer():
    machine = Machine([30, 30, 12], budgets=(900, 900, 2000))
    machine.run(300)
    assert "n2" not in machine.plan.nodes
    machine.speeds[:2] = [3, 3]
    machine.run(1200)
    ((moved_at, _),) = machine.moves
    assert moved_at > 300 + 180 + 600 and machine.plan.nodes == ["n2"]


def test_a_newcomer_stays_new_for_as_long_as_it_fetches_its_layers():
    states = timed(nodes(2000, 2000), (30, 60))
    plan = replace(target(states[:1], model(), None), id="p")
    holds = Holds()
    for layers in range(24):
        stock = (StoredLayers(model().weights, tuple(range(layers))),)
        holds.observe([states[0], replace(states[1], stock=stock)], 60 * layers)
    steps = next_steps(stocked(running(states, plan)), model())
    assert holds.overdue("m", steps, 60 * 24) == [-30]
