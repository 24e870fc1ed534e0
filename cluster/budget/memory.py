"""One bound on the memory of all requests together."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from cluster.protocol.errors import Busy, TooLarge

LEAST_BOUND = 512 << 20
SMALL_BYTES = 4 << 20  # a reservation up to this may use the last quarter of the bound


def bound_for(machine_bytes: int) -> int:
    return max(LEAST_BOUND, machine_bytes // 16)


class Reservation:
    """What one request, or one piece of its work, counts against the bound."""

    def __init__(self, memory: "RequestMemory") -> None:
        self._memory = memory
        self.size = 0
        self.closed = False
        # While this is set, the memory may be taken for another request. Any thread may then call it.
        self.on_preempted: Callable[[], object] | None = None

    def grow(self, size: int, begun: bool = False) -> None:
        """Counts that many more bytes. It raises TooLarge if they can never fit, and Busy if they don't now.

        An answer that has `begun` may use the quarter that is kept for small requests.
        """
        self._memory.add(self, size, begun)


_CURRENT = ContextVar[Reservation | None]("reservation", default=None)


def current_reservation() -> Reservation:
    reservation = _CURRENT.get()
    assert reservation, "no request is being served"
    return reservation


def charge(size: int, begun: bool = False) -> None:
    """Grows the reservation of the request that is being served. The node's own work has none."""
    reservation = _CURRENT.get()
    if reservation:
        reservation.grow(size, begun)


class RequestMemory:
    """Large requests can't crowd out small ones, and unfinished uploads give way to any other. It is thread-safe."""

    def __init__(self, bound: int) -> None:
        self.bound = bound
        self.used = 0
        self._bound_for_large = bound * 3 // 4
        self._open = set[Reservation]()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def reservation(self) -> Iterator[Reservation]:
        """Opens a reservation, which `charge` grows within this context."""
        reservation = Reservation(self)
        with self._lock:
            self._open.add(reservation)
        token = _CURRENT.set(reservation)
        try:
            yield reservation
        finally:
            _CURRENT.reset(token)
            with self._lock:
                self._close(reservation)

    def add(self, reservation: Reservation, size: int, begun: bool) -> None:
        with self._lock:
            if reservation.closed:
                raise self._full()
            wanted = reservation.size + size
            if wanted > self._bound_for_large:
                raise TooLarge(
                    f"the request needs more than the {self._bound_for_large >> 20} MiB of memory that this node "
                    "gives one; send it in parts"
                )
            bound = self.bound if begun or wanted <= SMALL_BYTES else self._bound_for_large
            if self.used + size > bound:
                self._preempt(self.used + size - bound, reservation)
            reservation.size = wanted
            self.used += size

    def _preempt(self, missing: int, spared: Reservation) -> None:
        """Frees the bytes by preempting the largest reservations that allow it, or preempts none and raises Busy."""
        willing = {other: other.on_preempted for other in self._open if other is not spared}
        victims = [(other, notify) for other, notify in willing.items() if notify]
        if sum(other.size for other, _ in victims) < missing:
            raise self._full()
        for other, notify in sorted(victims, key=lambda victim: -victim[0].size):
            missing -= other.size
            self._close(other)
            notify()
            if missing <= 0:
                return

    def _close(self, reservation: Reservation) -> None:
        self._open.discard(reservation)
        self.used -= reservation.size
        reservation.size = 0
        reservation.closed = True

    def _full(self) -> Busy:
        return Busy(f"other requests hold this node's {self.bound >> 20} MiB for requests; try again shortly")
