"""Swaps bytes among the members of a group, on the compute thread, over TLS sockets (see docs/tensors.md)."""

import contextlib
import functools
import os
import select
import socket
import ssl
import struct
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from cluster.peers.transport import MAX_MESSAGE_BYTES
from cluster.protocol.errors import Interrupted

POLL_SECONDS = 0.002  # without progress, before a member sleeps until a socket is ready
SILENCE_SECONDS = 300  # within a step. The roster notices a lost node long before this.
# A yield that lasts this long shows that others want the core. Polling then loses a time slice at each exchange,
# while a sleeper is woken at once. So there is none for many times as long.
CROWDED_SECONDS = 0.001
CROWDED_FACTOR = 20
LONGEST_CROWDED_SECONDS = 1
NAP_SECONDS = 10  # a socket that is closed just after its shutdown may never wake a sleeper
LEADER = 0
_LENGTH = struct.Struct("<I")
_NOT_READY = (ssl.SSLWantReadError, ssl.SSLWantWriteError)
_CLOSED = (OSError, ValueError)  # a socket that was closed here gives the second
_CLOSED_MESSAGE = "a connection within its group closed"
_SEND = ssl.SSLSocket.send
_RECEIVE = ssl.SSLSocket.recv_into
# A member that shares its core lets the other run while it polls.
_yield_core = getattr(os, "sched_yield", functools.partial(time.sleep, 0))


_Pending = dict[ssl.SSLSocket, memoryview]  # what has yet to go through each connection


class SocketExchange:
    """One member's connections, by the other end's rank. One thread uses it at a time, but any may `interrupt`.

    The weights flush the CPU's caches between two exchanges, so each call on their path takes microseconds.
    """

    def __init__(self, rank: int, sockets: Mapping[int, ssl.SSLSocket]) -> None:
        self._rank = rank
        self._sockets = dict(sockets)
        self._others = tuple(sockets.values())
        self._header = bytearray(_LENGTH.size)
        self._header_to_come: _Pending = {}
        self._polls_from = 0.0
        for each in self._others:
            each.setblocking(False)

    def gather(self, own: bytes, sizes: Sequence[int]) -> bytearray:
        return self._join(own, sizes, self._others)

    def collect(self, own: bytes, sizes: Sequence[int]) -> bytearray:
        if self._rank == LEADER:
            return self._join(own, sizes, ())
        self._transfer({self._sockets[LEADER]: memoryview(own)} if own else {}, {})
        return bytearray()

    def broadcast(self, message: bytes) -> None:
        """Sends a message from the leader to all others."""
        self._transfer(dict.fromkeys(self._others, memoryview(_LENGTH.pack(len(message)) + message)), {})

    def poll_message(self) -> bytes | None:
        """Returns the leader's next message, or None if none begins within a moment."""
        leader = self._sockets[LEADER]
        give_up = time.perf_counter() + POLL_SECONDS
        self._header_to_come.setdefault(leader, memoryview(self._header))
        while self._header_to_come:
            if not _advance(self._header_to_come, _RECEIVE) and not self._pause(give_up):
                return None
        (length,) = _LENGTH.unpack(self._header)
        if length > MAX_MESSAGE_BYTES:
            raise Interrupted("the leader of a group sent too long a message")
        message = bytearray(length)
        self._transfer({}, {leader: memoryview(message)} if length else {})
        return bytes(message)

    def wait_for_leader(self) -> None:
        """Sleeps until the leader sends more, or the connection ends. It follows a fruitless `poll_message`."""
        while not _sleep([], [self._sockets[LEADER]], NAP_SECONDS):
            pass

    def interrupt(self) -> None:
        """Ends every call that waits, here and on the other members, and makes all later ones fail."""
        for each in self._others:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(each, socket.SHUT_RDWR)  # the subclass's would also switch TLS off

    def close(self) -> None:
        for each in self._others:
            each.close()

    def _join(self, own: bytes, sizes: Sequence[int], receivers: Sequence[ssl.SSLSocket]) -> bytearray:
        joined = bytearray(sum(sizes))
        view = memoryview(joined)
        missing = {}
        start = 0
        for rank, size in enumerate(sizes):
            if rank == self._rank:
                view[start : start + size] = own
            elif size:
                missing[self._sockets[rank]] = view[start : start + size]
            start += size
        self._transfer(dict.fromkeys(receivers, memoryview(own)) if own else {}, missing)
        return joined

    def _transfer(self, unsent: _Pending, missing: _Pending) -> None:
        """Sends and receives by turns, since members that all sent first would fill each other's buffers."""
        sleep_at = None
        while unsent or missing:
            sent = _advance(unsent, _SEND)
            if _advance(missing, _RECEIVE) or sent:
                sleep_at = None
            elif sleep_at is None:
                sleep_at = time.perf_counter() + POLL_SECONDS
            elif not self._pause(sleep_at) and not _sleep(unsent, missing, SILENCE_SECONDS):
                raise Interrupted(f"a member of its group was silent for {SILENCE_SECONDS} s")

    def _pause(self, give_up: float) -> bool:
        """Yields the core between two polls. Returns False, at once, if it is time to sleep instead."""
        before = time.perf_counter()
        if not self._polls_from <= before < give_up:
            return False
        _yield_core()
        after = time.perf_counter()
        if after - before > CROWDED_SECONDS:
            self._polls_from = after + min(CROWDED_FACTOR * (after - before), LONGEST_CROWDED_SECONDS)
        return True


def _advance(pending: _Pending, move: Callable[[ssl.SSLSocket, memoryview], int]) -> bool:
    """Moves what each connection has or takes at once. Returns whether that was anything."""
    progressed = False
    for connection in tuple(pending):
        rest = pending[connection]
        try:
            count = move(connection, rest)
        except _NOT_READY:
            continue
        except _CLOSED:
            count = 0
        if not count:
            raise Interrupted(_CLOSED_MESSAGE)
        progressed = True
        if count < len(rest):
            pending[connection] = rest[count:]
        else:
            del pending[connection]
    return progressed


def _sleep(writing: Collection[ssl.SSLSocket], reading: Collection[ssl.SSLSocket], seconds: float) -> bool:
    """Says whether one of those connections became ready in time."""
    try:
        if sys.platform == "win32":  # it has no `poll`, but its `select` takes sockets of any number
            return any(select.select(reading, writing, [], seconds))
        sockets = select.poll()  # `selectors` would take longer to set up than most waits last
        for connection in reading:
            sockets.register(connection, select.POLLIN)
        for connection in writing:
            sockets.register(connection, select.POLLOUT | (select.POLLIN if connection in reading else 0))
        return bool(sockets.poll(1000 * seconds))
    except _CLOSED:
        raise Interrupted(_CLOSED_MESSAGE) from None
