"""The experts of one shard that are in memory."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from engines.kernels.ops import Linear
from engines.offload.expert import Expert
from engines.offload.history import Choices, Usage

READERS = 4  # a disk is fastest with several reads at once
GUESS_TURNS = 256  # layers that go on guessing after the last read from disk


class ExpertCache:
    """A shard's layers share it. One thread calls it, and its own threads only read from disk.

    A layer's turn is `begin`, perhaps `prefetch`, and then `take` for each chosen expert or `take_all`.
    Room is made before a read starts, so `used` counts the experts that are on their way too.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.hits = self.misses = self.used = 0
        self._room = budget  # less what opening an expert takes for a moment
        self._largest = 0
        self._usage = Usage()
        # The shard owns the experts. Its stage keeps this cache for its counts, and must keep no weights.
        self._experts: list[weakref.ref[Expert]] = []
        self._layers: list[range] = []
        self._held = np.zeros(0, bool)
        self._readers = ThreadPoolExecutor(READERS, "experts")
        self._reads: dict[int, Future[None]] = {}
        self._wanted: dict[int, None] = {}  # chosen in this turn and not yet taken, in order
        self._missed: set[int] = set()  # those of them that weren't here
        self._guessed: set[int] = set()  # for the next turn
        self._taken: list[int] = []  # in use
        self._since_disk = 0

    @property
    def guessing(self) -> bool:
        """Whether `prefetch` is worth a guess. It isn't while the system's page cache has every expert."""
        return self._since_disk < GUESS_TURNS

    def add_layer(self, experts: Sequence[Expert]) -> int:
        """Gives the layer's number. The caller keeps the experts alive."""
        self._room = min(self._room, self.budget - max(expert.scratch for expert in experts))
        self._largest = max(self._largest, *(expert.size for expert in experts))
        if self._largest > self._room:
            raise ValueError(f"a cache of {self.budget} bytes has no room for one expert")
        first = self._usage.add_layer(len(experts))
        self._experts += map(weakref.ref, experts)
        self._layers.append(range(first, first + len(experts)))
        self._held = np.pad(self._held, (0, len(experts)))
        return len(self._layers) - 1

    def begin(self, layer: int, choices: Choices) -> None:
        """Starts on the chosen experts that are missing, as far as they fit."""
        numbers = self._layers[layer]
        counts = np.bincount(choices.ravel(), minlength=len(numbers))
        self._usage.observe(layer, counts, max(1, len(choices)))
        self._wanted = dict.fromkeys((counts.nonzero()[0] + numbers.start).tolist())
        self._missed, self._guessed, self._taken = set(), set(), []
        self._since_disk += 1
        for number, read in list(self._reads.items()):
            if number not in self._wanted and read.cancel():  # a wrong guess, which the disk is spared
                self._evict(number)
            elif number in self._wanted and not read.done():
                self._missed.add(number)
            elif read.done() and read.exception():  # if it is wanted, it fails again, in its own turn
                self._evict(number)
            elif read.done():
                del self._reads[number]
        self._missed.update(number for number in self._wanted if not self._held[number])
        self._admit_wanted()

    def prefetch(self, layer: int, experts: Iterable[int]) -> None:
        """Reads them in the background, if there is room beside this turn's. The likeliest come first."""
        numbers = [self._layers[layer][expert] for expert in experts]
        if self._held[list(self._wanted)].all():
            self._guessed = set(numbers)
            self._admit([n for n in numbers if not self._held[n] and self._expert(n).on_disk()])

    def take(self, layer: int, expert: int) -> Sequence[Linear]:
        """The expert's matrices, which the caller must let go of before it takes another."""
        number = self._layers[layer][expert]
        if self._taken != [number]:
            self._taken = [number]
            if not self._held[number]:
                self._missed.add(number)
                self._displace_for(number)
            self._await(number)
            self._admit_wanted()  # into the room that the one before has left, while this one computes
        return self._expert(number).open()

    def take_all(self) -> bool:
        """Has all of this turn's experts in memory at once, unless they don't fit."""
        if not self._held[wanted := list(self._wanted)].all():
            return False
        self._taken = wanted
        for number in wanted:
            self._await(number)
        return True

    def _expert(self, number: int) -> Expert:
        expert = self._experts[number]()
        assert expert is not None
        return expert

    def _admit_wanted(self) -> None:
        self._admit([number for number in self._wanted if not self._held[number]])

    def _displace_for(self, number: int) -> None:
        """If the cache is full of experts whose turn is yet to come, the last of them give way."""
        later = [other for other in (*self._wanted, *self._guessed) if self._held[other]]
        while not self._admit([number]):
            self._missed.add(later[-1])
            self._evict(later.pop())

    def _admit(self, numbers: list[int]) -> bool:
        """In order, until one doesn't fit. Gives whether all did."""
        waits = None
        for number in numbers:
            expert = self._expert(number)
            while self.used + expert.size > self._room:
                if waits is None:
                    waits = np.where(self._held, self._usage.waits(), -1)
                    waits[[*self._wanted, *self._guessed, *self._taken]] = -1
                if waits[victim := int(waits.argmax())] < 0:
                    return False
                waits[victim] = -1
                self._evict(victim)
            self._start(number, expert)
        return True

    def _start(self, number: int, expert: Expert) -> None:
        self._held[number] = True
        self.used += expert.size
        expert.claim()
        if expert.on_disk():
            self._since_disk = 0
            self._reads[number] = self._readers.submit(expert.read, True)
        else:  # mapping it takes less time than waking a thread
            with self._evicting_on_error(number):
                expert.read(False)

    def _await(self, number: int) -> None:
        if read := self._reads.get(number):
            with self._evicting_on_error(number):
                if read.cancel():
                    self._expert(number).read(True)
                else:
                    read.result()
            del self._reads[number]
        self._wanted.pop(number, None)
        if number in self._missed:
            self.misses += 1
        else:
            self.hits += 1

    @contextlib.contextmanager
    def _evicting_on_error(self, number: int) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._evict(number)
            raise

    def _evict(self, number: int) -> None:
        if (read := self._reads.pop(number, None)) and not read.cancel():
            read.exception()  # waits, or its pages would come back after they were dropped
        expert = self._expert(number)
        expert.close()
        self._held[number] = False
        self.used -= expert.size
