"""The experts of one shard that are in memory."""

import weakref
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from engines.offload.expert import Expert, ExpertLinear
from engines.offload.history import Choices, ExpertUsage

READERS = 4  # a disk is fastest with several reads at once
SWEEP = 24  # making room frees one part in this many more: it costs far less for many experts at once
PREFETCH_TURNS = 256  # layers that go on prefetching after the last read from disk


class ExpertCache:
    """The cache that a shard's layers share. The device's thread calls it, and its own only read from disk.

    A layer's turn is `begin`, perhaps `prefetch`, and then `take` for each chosen expert or `take_all`.
    Room is made before a read starts, so `used` counts the experts that are on their way too.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.hits = 0
        self.misses = 0
        self.used = 0
        self._room = budget  # less what opening an expert takes for a moment
        self._largest = 0
        self._usage = ExpertUsage()
        # The shard owns the experts. Its stage keeps this cache for its counts, and must keep no weights.
        self._experts: list[weakref.ref[Expert]] = []
        self._layers: list[range] = []
        self._held: set[int] = set()
        self._readers = ThreadPoolExecutor(READERS, "experts")
        self._reads: dict[int, Future[None]] = {}
        self._chosen: dict[int, None] = {}  # chosen in this turn and not yet taken, in order
        self._missed: set[int] = set()  # those of them that weren't here
        self._prefetched: set[int] = set()  # for the next turn
        self._taken: list[int] = []  # in use
        self._since_disk = 0

    @property
    def prefetching(self) -> bool:
        """Whether `prefetch` is worth calling. It isn't while the system's page cache has every expert."""
        return self._since_disk < PREFETCH_TURNS

    def add_layer(self, experts: Sequence[Expert]) -> int:
        """Registers a layer's experts, and returns its number. The caller keeps the experts alive."""
        self._room = min(self._room, self.budget - max(expert.scratch for expert in experts))
        self._largest = max(self._largest, *(expert.size for expert in experts))
        if self._largest > self._room:
            raise ValueError(f"a cache of {self.budget} bytes has no room for one expert")
        first = self._usage.add_layer(len(experts))
        self._experts += map(weakref.ref, experts)
        self._layers.append(range(first, first + len(experts)))
        return len(self._layers) - 1

    def begin(self, layer: int, choices: Choices) -> None:
        """Starts on the chosen experts that are missing, as far as they fit."""
        first = self._layers[layer].start
        self._usage.observe(layer, choices)
        self._chosen = dict.fromkeys(sorted({first + expert for row in choices.tolist() for expert in row}))
        self._missed = set()
        self._prefetched = set()
        self._taken = []
        self._since_disk += 1
        for number, read in list(self._reads.items()):
            if number not in self._chosen and read.cancel():  # a wrong prediction, which the disk is spared
                self._evict(number)
            elif number in self._chosen and not read.done():
                self._missed.add(number)
            elif read.done() and read.exception():  # if it is chosen, it fails again, in its own turn
                self._evict(number)
            elif read.done():
                del self._reads[number]
        self._missed |= self._chosen.keys() - self._held
        self._admit_chosen()

    def prefetch(self, layer: int, experts: Iterable[int]) -> None:
        """Reads them in the background, if there is room beside this turn's. The likeliest come first."""
        numbers = [self._layers[layer][expert] for expert in experts]
        if self._held.issuperset(self._chosen):
            self._prefetched = set(numbers)
            self._admit([n for n in numbers if n not in self._held and self._expert(n).on_disk()])

    def take(self, layer: int, expert: int) -> Sequence[ExpertLinear]:
        """Returns the expert's matrices, which the caller must let go of before it takes another."""
        number = self._layers[layer][expert]
        if self._taken != [number]:
            self._taken = [number]
            if number not in self._held:
                self._missed.add(number)
                self._displace_for(number)
            self._await(number)
            self._admit_chosen()  # into the room that the one before has left, while this one computes
        return self._expert(number).open()

    def take_all(self) -> bool:
        """Has all of this turn's experts in memory at once, unless they don't fit."""
        if not self._held.issuperset(self._chosen):
            return False
        self._taken = list(self._chosen)
        for number in self._taken:
            self._await(number)
        return True

    def _expert(self, number: int) -> Expert:
        expert = self._experts[number]()
        assert expert is not None
        return expert

    def _admit_chosen(self) -> None:
        self._admit([number for number in self._chosen if number not in self._held])

    def _displace_for(self, number: int) -> None:
        """Admits the expert. If the cache is full of others whose turn is yet to come, the last give way."""
        later = [other for other in (*self._chosen, *self._prefetched) if other in self._held]
        while not self._admit([number]):
            self._missed.add(later[-1])
            self._evict(later.pop())

    def _admit(self, numbers: list[int]) -> bool:
        """Admits experts in order, until one doesn't fit, and says whether all did."""
        for index, number in enumerate(numbers):
            expert = self._expert(number)
            if self.used + expert.size > self._room and not self._make_room(expert.size):
                return False
            self._held.add(number)
            self.used += expert.size
            expert.pin()
            # One that the page cache has needs no read: the threads that compute map it as they go.
            if (self.prefetching or index == 0) and expert.on_disk():
                self._since_disk = 0
                self._reads[number] = self._readers.submit(expert.read)
        return True

    def _make_room(self, size: int) -> bool:
        idle = self._held.difference(self._chosen, self._prefetched, self._taken)
        for victim in self._usage.furthest_first(idle) if idle else ():
            self._evict(victim)
            if self.used + size <= self._room - self._room // SWEEP:
                break
        return self.used + size <= self._room

    def _await(self, number: int) -> None:
        read = self._reads.get(number)
        if read:
            try:
                if read.cancel():
                    self._expert(number).read()
                else:
                    read.result()
            except BaseException:
                self._evict(number)
                raise
            del self._reads[number]
        self._chosen.pop(number, None)
        if number in self._missed:
            self.misses += 1
        else:
            self.hits += 1

    def _evict(self, number: int) -> None:
        read = self._reads.pop(number, None)
        if read and not read.cancel():
            read.exception()  # waits, or its pages would come back after they were dropped
        expert = self._expert(number)
        expert.close()
        self._held.remove(number)
        self.used -= expert.size
