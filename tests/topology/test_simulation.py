"""Membership and placement through seeded joins, crashes and partitions, on the real decisions."""

import random
from dataclasses import replace

import pytest

from tests.support.states import MIB, model, running, speed
from topology.failover import look_ahead
from topology.membership import coordinator_of, group_of, probation
from topology.pools import view_of
from topology.reconcile import Deploy, Retire, successor
from topology.replicas import CROWD, UNUSED_SECONDS, next_steps
from topology.state import Device, LoadOptions, NodeState, PeerLink, Speed, StoredLayers


class World:
    """One tick is a second, in which every heartbeat arrives and every download finishes."""

    def __init__(self, models, speeds=None):
        """With `speeds`, in GB/s for each node, placement is `auto`."""
        self.speeds = speeds or {}
        self.models = models
        self.now = 0
        self.deploys = 0
        self.budgets = {}
        self.sides = {}
        self.born = {}
        self.losses = {}
        self.stock = {}
        self.plans = []
        self.last = {}
        self.active = 0  # requests at each head
        self.idle_seconds = 0

    def join(self, node, budget):
        self.budgets.setdefault(node, budget)
        self.sides[node] = 0
        self.born[node] = self.now
        self.stock.setdefault(node, {wanted.weights: set() for wanted in self.models})

    def crash(self, node):
        del self.sides[node]
        self.losses[node] = self.losses.get(node, 0) + 1
        self.plans = [plan for plan in self.plans if node not in plan.nodes]

    def split(self, sides):
        self.sides = dict(zip(self.sides, sides, strict=False))
        self.plans = [plan for plan in self.plans if len({self.sides[node] for node in plan.nodes}) == 1]

    def views(self):
        for side in set(self.sides.values()):
            ids = [node for node, own in self.sides.items() if own == side]
            contacts = tuple(PeerLink(node, ()) for node in ids)
            doubts = tuple(n for n in ids if self.now - self.born[n] < probation(self.losses.get(n, 0)))
            states = [
                NodeState(
                    node,
                    str(self.born[node]),
                    devices=(Device("cpu", self.budgets[node] * MIB, speed=self._speed(node)),),
                    peers=contacts,
                    doubts=doubts,
                    stock=tuple(
                        StoredLayers(weights, tuple(layers)) for weights, layers in self.stock[node].items()
                    ),
                )
                for node in ids
            ]
            leader = coordinator_of(ids[0], states)
            states = [replace(state, follows=leader) for state in states]
            for plan in self.plans:
                states = running(states, plan, self.active)
            states = [
                replace(state, deployments=tuple(map(self._aged, state.deployments))) for state in states
            ]
            yield group_of(leader, states)

    def _aged(self, deployment):
        return replace(deployment, idle_seconds=self.idle_seconds)

    def _speed(self, node):
        return speed(self.speeds.get(node, 30)) if self.speeds else Speed()

    def tick(self):
        """Whether anything changed."""
        self.now += 1
        changed = False
        for wanted in self.models:
            for group in list(self.views()):
                for step in next_steps(group, wanted, self.last.get(wanted.name))[:1]:
                    changed |= self._apply(step)
                for plan in self.plans:
                    if plan.model == wanted and plan.head in [node.id for node in group]:
                        changed |= self._fetch(group, plan)
        self.check()
        return changed

    def _apply(self, step):
        if isinstance(step, Deploy):
            self.deploys += 1
            plan = self.last[step.plan.model.name] = replace(step.plan, id=f"{self.deploys:05}")
            self.plans = [*(old for old in self.plans if old is not step.replaces), plan]
            self._store(plan)
        elif isinstance(step, Retire):
            self.plans.remove(step.plan)
        return isinstance(step, Deploy | Retire)

    def _fetch(self, group, plan):
        better = successor(view_of(group, plan), plan)
        return bool(better and self._store(better.plan))

    def _store(self, plan):
        disks = [(self.stock[stage.node][plan.model.weights], set(stage.layers)) for stage in plan.stages]
        missing = any(layers - on_disk for on_disk, layers in disks)
        for on_disk, layers in disks:
            on_disk |= layers
        return missing

    def check(self):
        for plan in self.plans:
            assert [layer for stage in plan.stages for layer in stage.layers] == list(
                range(plan.model.layers)
            )
        for node in self.sides:
            held = sum(stage.memory for plan in self.plans for stage in plan.stages if stage.node == node)
            assert held <= self.budgets[node] * MIB
            names = [plan.model.name for plan in self.plans if node in plan.nodes]
            assert len(names) == len(set(names))

    def settle(self):
        self.now += 1000
        assert not all(self.tick() for _ in range(80)), "the plan never settles"
        assert not self.tick()


def shake(world, names, rng):
    for _ in range(40):
        node = rng.choice(names)
        chance = rng.random()
        if node not in world.sides:
            world.join(node, 0)
        elif chance < 0.4:
            world.crash(node)
        elif chance < 0.6:
            world.split(rng.choices(range(rng.randint(1, 3)), k=len(names)))
        world.tick()
    world.settle()


@pytest.mark.parametrize(("seed", "size"), [*((seed, 2 + seed) for seed in range(16)), (0, 64), (1, 64)])
def test_nobody_is_over_budget_every_layer_is_placed_once_and_the_plan_settles(seed, size):
    rng = random.Random(seed)
    names = [f"n{index:02}" for index in range(size)]
    speeds = {node: rng.choice([5, 30, 35, 200]) for node in names if seed % 2}
    world = World([model(layers=80, layer=20 * MIB), replace(model(layers=12), name="small")], speeds)
    for node in names:
        world.join(node, rng.choice([30, 300, 1000, 4000]))
    shake(world, names, rng)
    world.split([0] * size)
    world.join("large", 20_000)
    world.settle()
    assert sorted(plan.model.name for plan in world.plans) == ["m", "small"]
    assert not any(plan.reduced for plan in world.plans)


@pytest.mark.parametrize("seed", range(16))
def test_replicas_settle_at_the_number_that_is_asked_for_and_at_one_once_auto_is_unused(seed):
    rng = random.Random(seed)
    names = [f"n{index}" for index in range(rng.randint(3, 7))]
    asked = rng.choice(["auto", "2", "3"])
    speeds = {node: rng.choice([20, 30, 200]) for node in names if seed % 2}
    world = World([model(ask=LoadOptions(replicas=asked)), replace(model(layers=4), name="small")], speeds)
    world.active = CROWD
    for node in names:
        world.join(node, rng.choice([300, 800, 4000]))
    shake(world, names, rng)
    world.split([0] * len(names))
    for node in ("x", "y", "z"):
        world.join(node, 8000)
    world.settle()
    world.active = 0
    world.idle_seconds = UNUSED_SECONDS
    world.settle()
    count = 1 if asked == "auto" else int(asked)
    assert sorted(plan.model.name for plan in world.plans) == ["m"] * count + ["small"]


def test_a_flapping_node_soon_stops_causing_reloads():
    world = World([model()])
    for node in ("a", "b", "flapping"):
        world.join(node, 2000)
    world.settle()
    for _ in range(30):
        world.crash("flapping")
        world.tick()
        world.join("flapping", 2000)
        for _ in range(10):
            world.tick()
    assert world.deploys <= 6
    world.settle()
    assert len(world.plans[0].stages) == 3


@pytest.mark.parametrize("lost", ["a", "b", "c", "d"])
@pytest.mark.parametrize("speeds", [None, {"a": 10, "b": 10, "c": 11, "d": 10}])
def test_after_a_loss_the_survivors_need_only_the_layers_that_they_kept_for_it(lost, speeds):
    world = World([model()], speeds)
    for node, budget in zip("abcd", [900, 2000, 700, 1500], strict=True):
        world.join(node, budget)
    world.settle()
    (group,) = world.views()
    (before,) = world.plans
    kept = {node: look_ahead(group, before).layers_to_keep(node)[1] for node in "abcd"}
    world.crash(lost)
    world.tick()
    assert speeds or world.plans[0].nodes == [node for node in before.nodes if node != lost]
    assert all(set(stage.layers) <= set(kept[stage.node]) for stage in world.plans[0].stages)
