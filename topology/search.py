"""Finds the ring that is fastest for a single stream.

That is a travelling salesman who also picks his towns, so it is a heuristic: grow rings from several
seeds, then improve the best by single changes. Its effort is counted, not timed, so every node finds
the same ring. A device is an index into `offered`, and a ring is a list of them with its head first.
It counts in average layers, so that a ring's time doesn't depend on which layers each device gets.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from topology.cost import head_seconds, hop_seconds, layer_seconds
from topology.layers import most_stages
from topology.placement import Offer
from topology.state import Model, NodeId
from topology.tours import NOTHING, detour, inserted, length, untangled

SEEDING_EFFORT = 96  # devices, over all the rings that are grown
IMPROVING_EFFORT = 24  # the same, over those that are improved
CHOICES = 4  # of devices to take in, and of devices to drop, in one step


class Search:
    """The devices that can hold a layer of a model, with tables of their room and their seconds."""

    def __init__(self, offered: Sequence[Offer], model: Model) -> None:
        rooms = {offer: offer.room(model) for offer in offered}
        self.model = model
        self.offered = [offer for offer in offered if rooms[offer].average_layers(head=False)]
        self.alike = all(offer.sizes(model).alike for offer in offered)
        self.layers = model.layers
        self.most_stages = most_stages(model)
        self.layer = [layer_seconds(offer, model) for offer in self.offered]
        self.head = [head_seconds(offer, model) for offer in self.offered]
        self.rooms = [rooms[offer] for offer in self.offered]
        self.room = [room.average_layers(head=False) for room in self.rooms]
        self.head_room = [room.average_layers(head=True) for room in self.rooms]
        self.hops = [[0.0] * len(self.offered) for _ in self.offered]
        for i, one in enumerate(self.offered):
            for j, other in enumerate(self.offered[:i]):
                self.hops[i][j] = self.hops[j][i] = hop_seconds(one, other)

    def devices(self, keys: Iterable[tuple[NodeId, str]]) -> list[int]:
        """The devices with these keys, less any that are not in the search."""
        indexes = {offer.key: index for index, offer in enumerate(self.offered)}
        return [indexes[key] for key in keys if key in indexes]

    def seconds(self, ring: Sequence[int]) -> float:
        """A token's time with the best split of layers, or infinity if the ring can't hold them."""
        return self._computing(ring, ring[:1])[0] + length(self.hops, ring)

    def fastest(self) -> list[int] | None:
        """The fastest ring that it finds, or None if it finds none that holds the model."""
        grown: dict[frozenset[int], list[int]] = {}
        effort = 0
        for seed in sorted(range(len(self.offered)), key=lambda i: self.layer[i]):
            # Once effort runs short, it goes to the parts of the network that no ring has reached.
            if effort > SEEDING_EFFORT / 4 and any(seed in members for members in grown):
                continue
            if effort > SEEDING_EFFORT and grown:
                break
            ring = self.grown([seed])
            if ring:
                grown.setdefault(frozenset(ring), ring)
                effort += len(ring)
        improved = []
        effort = 0
        for ring in sorted((self.headed(ring) for ring in grown.values()), key=self.seconds):
            if effort < IMPROVING_EFFORT:
                improved.append(self._improved(ring))
                effort += len(ring) + CHOICES
        return min(improved, key=self.seconds, default=None)

    def grown(self, ring: list[int]) -> list[int] | None:
        """The ring with the devices that hold the missing layers most cheaply, until it holds them all."""
        near = {i: min(row[member] for member in ring) for i, row in enumerate(self.hops) if i not in ring}
        missing = self.layers - self._capacity(ring)
        while missing > 0:
            if not near or len(ring) == self.most_stages:
                return None
            if len(ring) + 1 == self.most_stages:  # the last must hold all that is missing
                enough = {i: hop for i, hop in near.items() if self._capacity([*ring, i]) >= self.layers}
                near = enough or near
            best = min(near, key=lambda i: self.layer[i] + near[i] / min(self.room[i], missing))
            ring = inserted(self.hops, ring, best)
            row = self.hops[best]
            near = {i: min(hop, row[i]) for i, hop in near.items() if i != best}
            missing = self.layers - self._capacity(ring)
        return ring

    def headed(self, ring: list[int]) -> list[int]:
        """The ring, turned so that its best head is first."""
        if not ring:
            return ring
        place = ring.index(self._computing(ring, ring)[1])
        return ring[place:] + ring[:place]

    def joiners(self, ring: Sequence[int]) -> list[int]:
        """The devices outside the ring, ordered by what each would add to a token with an equal share."""
        usual = sum(self.layer[i] for i in ring) / len(ring)

        def added(device: int) -> float:
            computing = (self.layer[device] - usual) * self.layers / (len(ring) + 1)
            return detour(self.hops, ring, device)[0] + computing

        return sorted((i for i in range(len(self.offered)) if i not in ring), key=added)

    def _capacity(self, ring: Sequence[int]) -> int:
        """The layers that the ring holds, under the head that loses the fewest."""
        lost = [self.room[i] - self.head_room[i] for i in ring if self.head_room[i]]
        return sum(self.room[i] for i in ring) - min(lost) if lost else 0

    def _computing(self, ring: Sequence[int], heads: Sequence[int]) -> tuple[float, int]:
        """The least time without links, and which of `heads` gives it. Each device has at least a layer."""
        layer = self.layer
        left = self.layers - len(ring)
        counts = {}
        vacant = []
        seconds = 0.0
        for i in sorted(ring, key=layer.__getitem__):
            count = min(self.room[i], left + 1)
            counts[i] = count
            left -= count - 1
            seconds += count * layer[i]
            if count < self.room[i]:
                vacant.append((i, self.room[i] - count))
        best = math.inf, heads[0]
        if left or len(ring) > self.most_stages:
            return best
        for head in heads:
            total = seconds + self.head[head]
            if total >= best[0] or not self.head_room[head]:
                continue
            # The layers for which the head has no room go to the fastest devices that do.
            displaced = counts[head] - self.head_room[head]
            for i, space in vacant:
                if displaced <= 0:
                    break
                if i != head:
                    total += min(space, displaced) * (layer[i] - layer[head])
                    displaced -= space
            if displaced <= 0 and total < best[0]:
                best = total, head
        return best

    def _improved(self, ring: list[int]) -> list[int]:
        """The ring after a few rounds of the single change that gains the most."""

        def seconds(ring: list[int]) -> float:
            return self._computing(ring, ring)[0] + length(self.hops, ring)

        ring = untangled(self.hops, ring)
        for _ in range(2 * CHOICES):
            better = min(self._changes(ring), key=seconds, default=ring)
            if seconds(better) > seconds(ring) - NOTHING:
                break
            ring = better
        return self.headed(untangled(self.hops, ring))

    def _changes(self, ring: list[int]) -> Iterator[list[int]]:
        """The likeliest rings with a device less, one more, or one in place of one or two."""
        hops = self.hops
        slowest = max(self.layer[i] for i in ring)

        def worth(i: int) -> float:
            return min(self.room[i], self.layers) * (slowest - self.layer[i]) - self.head[i]

        def saved(place: int) -> float:
            before = ring[place - 1]
            i = ring[place]
            after = ring[(place + 1) % len(ring)]
            return hops[before][i] + hops[i][after] - hops[before][after] - worth(i)

        leaving = [ring[place] for place in sorted(range(len(ring)), key=saved, reverse=True)[:CHOICES]]
        outside = [i for i in range(len(hops)) if i not in ring]
        coming = sorted(outside, key=lambda i: 2 * min(map(hops[i].__getitem__, ring)) - worth(i))[:CHOICES]
        groups = [(), *((i,) for i in leaving), *pairwise(leaving)]
        for gone in groups:
            rest = [i for i in ring if i not in gone]
            if rest:
                yield rest
            for i in coming:
                yield inserted(hops, rest, i) if rest else [i]
