"""Swaps bytes among the members of a group, on the compute thread, over TLS sockets (see docs/tensors.md)."""

import contextlib
import functools
import os
import selectors
import socket
import ssl
import struct
import time
from collections.abc import Iterator, Mapping, Sequence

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
# A member that shares its core lets the other run while it polls.
_yield_core = getattr(os, "sched_yield", functools.partial(time.sleep, 0))


class SocketExchange:
    """One member's connections, by the other end's rank. One thread uses it at a time, but any may `interrupt`."""

    def __init__(self, rank: int, sockets: Mapping[int, ssl.SSLSocket]) -> None:
        self._rank = rank
        self._sockets = dict(sockets)
        self._header = b""  # what has come of the next message's length
        self._polls_from = 0.0
        for each in sockets.values():
            each.setblocking(False)

    def gather(self, own: bytes, sizes: Sequence[int]) -> list[bytes]:
        pieces = self._transfer(own, list(self._sockets), {rank: sizes[rank] for rank in self._sockets})
        pieces[self._rank] = own
        return [pieces[rank] for rank in range(len(sizes))]

    def collect(self, own: bytes, sizes: Sequence[int]) -> list[bytes]:
        if self._rank != LEADER:
            self._transfer(own, [LEADER], {})
            return []
        pieces = self._transfer(b"", [], {rank: sizes[rank] for rank in self._sockets})
        return [own, *(pieces[rank] for rank in range(1, len(sizes)))]

    def broadcast(self, message: bytes) -> None:
        """Sends a message from the leader to all others."""
        self._transfer(_LENGTH.pack(len(message)) + message, list(self._sockets), {})

    def poll_message(self) -> bytes | None:
        """Returns the leader's next message, or None if none begins within a moment."""
        give_up = time.perf_counter() + POLL_SECONDS
        with _translated():
            while len(self._header) < _LENGTH.size:
                try:
                    self._header += _receive(self._sockets[LEADER], _LENGTH.size - len(self._header))
                except _NOT_READY:
                    if not self._pause(give_up):
                        return None
        (length,) = _LENGTH.unpack(self._header)
        self._header = b""
        if length > MAX_MESSAGE_BYTES:
            raise Interrupted("the leader of a group sent too long a message")
        return self._transfer(b"", [], {LEADER: length})[LEADER]

    def wait_for_leader(self) -> None:
        """Sleeps until the leader sends more, or the connection ends. It follows a fruitless `poll_message`."""
        with _translated():
            while not self._sleep([], [LEADER], NAP_SECONDS):
                pass

    def interrupt(self) -> None:
        """Ends every call that waits, here and on the other members, and makes all later ones fail."""
        for each in self._sockets.values():
            with contextlib.suppress(OSError):
                socket.socket.shutdown(each, socket.SHUT_RDWR)  # the subclass's would also switch TLS off

    def close(self) -> None:
        for each in self._sockets.values():
            each.close()

    def _transfer(self, data: bytes, receivers: Sequence[int], sizes: Mapping[int, int]) -> dict[int, bytes]:
        """Sends and receives by turns, since members that all sent first would fill each other's buffers."""
        unsent = dict.fromkeys(receivers, memoryview(data)) if data else {}
        missing = {rank: size for rank, size in sizes.items() if size}
        chunks: dict[int, list[bytes]] = {rank: [] for rank in sizes}
        sleep_at = None
        with _translated():
            while unsent or missing:
                sent = self._send_some(unsent)
                received = self._receive_some(missing, chunks)
                if sent or received:
                    sleep_at = None
                elif sleep_at is None:
                    sleep_at = time.perf_counter() + POLL_SECONDS
                elif self._pause(sleep_at):
                    continue
                elif not self._sleep(list(unsent), list(missing), SILENCE_SECONDS):
                    raise Interrupted(f"a member of its group was silent for {SILENCE_SECONDS} s")
        return {rank: b"".join(own) for rank, own in chunks.items()}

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

    def _send_some(self, unsent: dict[int, memoryview]) -> bool:
        progressed = False
        for rank, data in list(unsent.items()):
            try:
                count = self._sockets[rank].send(data)
            except _NOT_READY:
                continue
            progressed = True
            unsent[rank] = data[count:]
            if count == len(data):
                del unsent[rank]
        return progressed

    def _receive_some(self, missing: dict[int, int], chunks: Mapping[int, list[bytes]]) -> bool:
        progressed = False
        for rank, size in list(missing.items()):
            try:
                chunk = _receive(self._sockets[rank], size)
            except _NOT_READY:
                continue
            progressed = True
            chunks[rank].append(chunk)
            missing[rank] = size - len(chunk)
            if len(chunk) == size:
                del missing[rank]
        return progressed

    def _sleep(self, writing: Sequence[int], reading: Sequence[int], seconds: float) -> bool:
        """Says whether one of those members' sockets became ready in time."""
        with selectors.DefaultSelector() as selector:
            for rank in {*writing, *reading}:
                events = selectors.EVENT_WRITE if rank in writing else 0
                if rank in reading:
                    events |= selectors.EVENT_READ
                selector.register(self._sockets[rank], events)
            return bool(selector.select(seconds))


def _receive(connection: ssl.SSLSocket, most: int) -> bytes:
    chunk = connection.recv(min(most, 1 << 14))  # a call gives at most one TLS record
    if not chunk:
        raise ConnectionResetError
    return chunk


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError):  # a closed socket gives the second
        raise Interrupted("a connection within its group closed") from None
