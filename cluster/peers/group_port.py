"""The port on which the members of a group connect to each other, with the same mutual TLS as gRPC's."""

import asyncio
import contextlib
import logging
import socket
import ssl
import struct
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cluster.peers.trust import NODE_NAME, Certificates
from cluster.protocol.errors import Interrupted
from cluster.tasks import accept

log = logging.getLogger(__name__)

VERSION = 1  # of all that is said on this port
HANDSHAKE_SECONDS = 5
MOST_HANDSHAKES = 32  # at once. A further caller takes the place of the one that has taken the longest.
_GREETING = struct.Struct("<HH64s")  # the version, the caller's rank, and the name of what it calls for

Callee = Callable[[int, ssl.SSLSocket], None]  # takes the caller's rank, and owns the connection from then on


def tls_context(certificates: Certificates, server: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=certificates.authority.decode())
    if server:
        context.num_tickets = 0
    with tempfile.TemporaryDirectory() as folder:  # only its owner can read it, and `ssl` takes only a file
        path = Path(folder, "node.pem")
        path.write_bytes(certificates.private_key + certificates.certificate)
        context.load_cert_chain(path)
    return context


class GroupPort:
    def __init__(self, listener: socket.socket, certificates: Certificates) -> None:
        self.port: int = listener.getsockname()[1]
        self._listener = listener
        self._server = tls_context(certificates, server=True)
        self._client = tls_context(certificates, server=False)
        self._callees: dict[bytes, Callee] = {}
        self._handshakes: list[ssl.SSLSocket] = []  # the oldest first
        self._threads = ThreadPoolExecutor(2 * MOST_HANDSHAKES, "group-port")

    @contextlib.contextmanager
    def answering(self, name: str, callee: Callee) -> Iterator[None]:
        """Passes on the calls for that name, on the event loop, until the block ends."""
        self._callees[name.encode()] = callee
        try:
            yield
        finally:
            del self._callees[name.encode()]

    async def call(self, address: str, port: int, name: str, rank: int) -> ssl.SSLSocket:
        """Connects to that port of the host in a peer's address, or raises Interrupted."""
        host = address.rpartition(":")[0].strip("[]")
        try:
            return await asyncio.wrap_future(self._threads.submit(self._call, host, port, name, rank))
        except OSError as error:
            raise Interrupted(f"TCP port {port} of {host} can't be reached: {error}") from None

    async def run(self) -> None:
        self._listener.setblocking(False)
        async with asyncio.TaskGroup() as tasks:
            while True:
                with contextlib.suppress(ConnectionError):
                    plain = await accept(self._listener)
                    tasks.create_task(self._answer(plain))

    def _call(self, host: str, port: int, name: str, rank: int) -> ssl.SSLSocket:
        with contextlib.ExitStack() as on_failure:
            plain = on_failure.enter_context(socket.create_connection((host, port), HANDSHAKE_SECONDS))
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection = on_failure.enter_context(self._client.wrap_socket(plain, server_hostname=NODE_NAME))
            connection.sendall(_GREETING.pack(VERSION, rank, name.encode()))
            on_failure.pop_all()
        return connection

    async def _answer(self, plain: socket.socket) -> None:
        try:
            with contextlib.ExitStack() as on_failure:
                on_failure.enter_context(plain)
                plain.settimeout(HANDSHAKE_SECONDS)
                plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection = self._server.wrap_socket(plain, server_side=True, do_handshake_on_connect=False)
                on_failure.enter_context(connection)
                version, rank, name = await self._greeting(connection)
                callee = self._callees.get(name.rstrip(b"\0"))
                if callee and version == VERSION:
                    on_failure.pop_all()
                    callee(rank, connection)
        except (OSError, ValueError, struct.error) as error:
            log.debug("A call to the group port failed: %s", error)

    async def _greeting(self, connection: ssl.SSLSocket) -> tuple[int, int, bytes]:
        def shake_hands() -> bytes:
            connection.do_handshake()
            return connection.recv(_GREETING.size)

        if len(self._handshakes) >= MOST_HANDSHAKES:
            _hang_up(self._handshakes.pop(0))
        self._handshakes.append(connection)
        try:
            version, rank, name = _GREETING.unpack(
                await asyncio.wrap_future(self._threads.submit(shake_hands))
            )
        except asyncio.CancelledError:
            _hang_up(connection)
            raise
        finally:
            if connection in self._handshakes:
                self._handshakes.remove(connection)
        return version, rank, name


def _hang_up(connection: ssl.SSLSocket) -> None:
    """Wakes the thread that waits on the connection."""
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)
