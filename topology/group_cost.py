"""A group's speed and memory. To the rest of the planner, a group is one device with these."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from topology.backends import STORAGE_BACKEND
from topology.layers import sizes_of
from topology.placement import Offer, least_pages
from topology.state import Device, LinkSpeed, Model, Portion, Speed

GROUP_BACKEND = "core"
VALUE_BYTES = 4
# For each other member, beyond the link's own delay. That is timed with warm caches, which the weights flush.
EXCHANGE_SECONDS = 0.0001
# Nodes on one machine together read at most this many times what one can. Two cores have given 1.3 to 1.8.
SHARED_MEMORY = 1.5


def can_join(device: Device) -> bool:
    return device.backend == GROUP_BACKEND and not device.spare


def link_between(one: Offer, other: Offer) -> LinkSpeed:
    """The link's figures, from the end that measures it. They are all zero until it has.

    It is blocked if either end can't connect to the other.
    """
    lower, higher = sorted((one, other), key=lambda offer: offer.node)
    if higher.links.get(lower.node, LinkSpeed()).blocked:
        return LinkSpeed(blocked=True)
    return lower.links.get(higher.node, LinkSpeed())


def dealt(count: int, shares: Sequence[int]) -> list[int]:
    """How many of so many heads, panels or experts each member gets, as in `engines.groups.Share.ranges`."""
    total = sum(shares)
    bounds = [0]
    for rank, so_far in enumerate(itertools.accumulate(shares)):
        nearest = (2 * count * so_far + total) // (2 * total)
        leaving_one_each = count - (len(shares) - 1 - rank)
        bounds.append(min(count, max(bounds[-1] + 1, min(nearest, leaving_one_each))))
    return [stop - start for start, stop in itertools.pairwise(bounds)]


@dataclass(frozen=True)
class Group:
    model: Model
    members: tuple[Offer, ...]  # the leader first
    shares: tuple[int, ...]

    @property
    def links(self) -> list[LinkSpeed]:
        return [link_between(one, other) for one, other in itertools.combinations(self.members, 2)]

    def as_one(self) -> Offer:
        """The group as one device, under its leader's name."""
        leader = self.members[0]
        return replace(leader, device=replace(leader.device, speed=self._speed()), free=self._capacity())

    def member_bytes(self, rank: int, layers: range, pages: int) -> int:
        """A member's memory. The leader holds all of the head, beside its share of the output matrix."""
        sizes = sizes_of(self.model, GROUP_BACKEND)
        portions = self.model.division.portions
        of_weights = sum(each.weights * self._fractions(each)[rank] for each in portions)
        of_state = max((self._fractions(each)[rank] for each in portions if each.has_state), default=1)
        adapters = self.model.adapter_room * len(layers)
        held = sizes.working + adapters + of_weights * (sizes.weights.over(layers) - adapters)
        held += of_state * (sizes.state.over(layers) + pages * sizes.page.over(layers))
        if layers.start == 0:
            held += sizes.head_read * self.shares[rank] / sum(self.shares)
        if layers.start == 0 and rank == 0:
            held += sizes.head
        return math.ceil(held)

    def _fractions(self, portion: Portion) -> list[float]:
        if not portion.units:
            return [1] * len(self.shares)
        return [count / portion.units for count in dealt(portion.units, self.shares)]

    def _capacity(self) -> int:
        """The bytes of a single device that would hold as many layers as the group can."""
        sizes = sizes_of(self.model, GROUP_BACKEND)
        layers = range(self.model.layers)
        pages = least_pages(self.model)
        models = []  # how many times over each member could hold its share of all the layers
        for rank, member in enumerate(self.members):
            fixed = self.member_bytes(rank, range(0), pages)
            models.append((member.free - fixed) / max(1, self.member_bytes(rank, layers, pages) - fixed))
        return max(0, sizes.working + sizes.head + int(min(models) * sizes.layer_bytes(layers, pages)))

    def _speed(self) -> Speed:
        speeds = [member.device.speed for member in self.members]
        if not all(speed.q4 for speed in speeds):
            return Speed()
        division = self.model.division
        others = len(self.members) - 1
        delay = max(link.delay for link in self.links)
        bandwidth = min(link.bandwidth for link in self.links) or math.inf
        # Each member sends its part to every other, and the one with the largest part takes the longest.
        sent = others * max(self.shares) / sum(self.shares)
        row_seconds = VALUE_BYTES * division.values * sent / bandwidth
        logits_seconds = 2 * delay + VALUE_BYTES * division.vocabulary * others / (others + 1) / bandwidth
        exchanging = division.exchanges * (delay + others * EXCHANGE_SECONDS) + row_seconds
        layer_bytes = sizes_of(self.model, STORAGE_BACKEND).read.total / self.model.layers
        prompt = self._together([speed.prompt for speed in speeds], one_token=False)
        ceiling = self._memory_ceiling()
        return Speed(
            q4=min(ceiling, self._together([speed.q4 for speed in speeds])),
            q8=min(ceiling, self._together([speed.q8 for speed in speeds])),
            dense=min(ceiling, self._together([speed.dense for speed in speeds])),
            prompt=1 / (1 / prompt + row_seconds / layer_bytes),
            layer_seconds=(
                max(speed.layer_seconds for speed in speeds) + exchanging + logits_seconds / self.model.layers
            ),
        )

    def _together(self, rates: Sequence[float], one_token: bool = True) -> float:
        """The members' joint rate. At each exchange, all wait for the slowest."""
        seconds = 0.0
        for portion in self.model.division.portions:
            fractions = self._fractions(portion)
            if portion.chosen and one_token:  # its experts seldom fall evenly: add a standard deviation
                fractions = [min(1, f + math.sqrt(f * (1 - f) / portion.chosen)) for f in fractions]
            seconds += portion.read * max(f / rate for f, rate in zip(fractions, rates, strict=True))
        return 1 / seconds

    def _memory_ceiling(self) -> float:
        """The most that the group can read in a second, if some of its members share one machine's memory."""
        ceiling = math.inf
        for pool in {member.device.pool for member in self.members} - {""}:
            ranks = [rank for rank, member in enumerate(self.members) if member.device.pool == pool]
            if len(ranks) > 1:
                speeds = [self.members[rank].device.speed for rank in ranks]
                fastest = max(max(speed.q4, speed.q8, speed.dense) for speed in speeds)
                fraction = sum(self.shares[rank] for rank in ranks) / sum(self.shares)
                ceiling = min(ceiling, SHARED_MEMORY * fastest / fraction)
        return ceiling
