"""Accepts HTTP connections: no more than the node has files for, and none for longer than it makes progress."""

import asyncio
import contextlib
import errno
import logging
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from typing import Any

from aiohttp import StreamReader, web
from aiohttp.http import HttpProcessingError

from cluster.api.tls_layer import TlsLayer
from cluster.tasks import accept, stop_all

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 1024
MAX_HEADER_BYTES = 1 << 16
BACKLOG = 2048
SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)

# Time is counted in sweeps, so that a node that was frozen or asleep doesn't blame its clients.
SWEEPS_A_SECOND = 4
SILENT_SECONDS = 30  # for all of a request's headers, or for the next bytes of its body
UNREAD_SECONDS = 300  # for a client to read any of its reply
# At the limit, a connection is closed after this long with an unfinished request, or between requests.
CROWDED_SILENT_SECONDS = 0.5
CROWDED_IDLE_SECONDS = 5

HEADERS_TOO_LARGE = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
)
TIMED_OUT = b"HTTP/1.1 408 Request Timeout\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


def connection_limit(open_files: int) -> int:
    """Leaves half of the process's files for peers, weights and state."""
    return min(MAX_CONNECTIONS, open_files // 2)


class Connection(web.RequestHandler):
    """aiohttp's protocol for one connection, which also knows what the connection is waiting for."""

    def __init__(self, manager: web.Server, server: "HttpServer", **options: Any) -> None:
        super().__init__(manager, loop=asyncio.get_running_loop(), **options)
        self._server = server
        self._socket: asyncio.Transport | None = None  # beneath any TLS, and kept while aiohttp's closes
        self._body: StreamReader | None = None  # of the latest request
        self._header_bytes = 0  # of the next request
        self._headers_ended = False
        self._unread_bytes = 0
        self._unread_seconds = 0.0
        self._handling = False
        self.quiet_seconds = 0.0

    @property
    def owes_bytes(self) -> bool:
        """Says whether the client has yet to finish a request, or to begin its first."""
        return self._body is None or not self._body.is_eof() or self._header_bytes > 0

    @property
    def answering(self) -> bool:
        return self._handling and self._body is not None and self._body.is_eof()

    @property
    def evictable(self) -> bool:
        patience = CROWDED_SILENT_SECONDS if self.owes_bytes else CROWDED_IDLE_SECONDS
        return self.quiet_seconds > patience and not self.answering

    @property
    def crowded(self) -> bool:
        return self._server.full

    @contextlib.contextmanager
    def handling(self, request: web.Request) -> Iterator[None]:
        self._body = request.content
        self._header_bytes = 0
        self._headers_ended = False
        self._handling = True
        self.quiet_seconds = 0
        try:
            yield
        finally:
            self._handling = False
            self.quiet_seconds = 0
            if "Content-Encoding" in request.headers and not request.content.is_eof():
                self.force_close()  # aiohttp would inflate the rest, without a limit, only to discard it

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        if self._socket is None:
            assert self.transport
            self.opened(self.transport)

    def opened(self, tcp: asyncio.Transport) -> None:
        """Puts the connection under the limits. A TLS handshake counts as a part of its first headers."""
        self._socket = tcp
        self._server.connections.add(self)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._server.forget(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._body is not None and not self._body.is_eof():
            self.quiet_seconds = 0
        elif not self._headers_ended:
            self._count_headers(data)
        if self._header_bytes > MAX_HEADER_BYTES:
            self.abort(HEADERS_TOO_LARGE)
        else:
            super().data_received(data)

    def sweep(self) -> None:
        assert self._socket
        unread = self._socket.get_write_buffer_size()
        if unread and unread >= self._unread_bytes:
            self._unread_seconds += 1 / SWEEPS_A_SECOND
        else:
            self._unread_seconds = 0
        self._unread_bytes = unread
        self.quiet_seconds += 1 / SWEEPS_A_SECOND
        if self._unread_seconds > UNREAD_SECONDS:
            self.abort()
        elif self.owes_bytes and self.quiet_seconds > SILENT_SECONDS and not self.answering:
            self.abort(TIMED_OUT)

    def abort(self, last_words: bytes = b"") -> None:
        assert self._socket
        if self.transport and not self.transport.is_closing():
            self.transport.write(last_words)
        self._socket.abort()
        self._server.forget(self)

    def _count_headers(self, data: bytes) -> None:
        """Limits the headers' total, which aiohttp doesn't. What follows their end is the handler's to limit."""
        if not self._header_bytes:
            data = data.lstrip(b"\r\n")  # HTTP allows empty lines before a request
        if data and not self._header_bytes:
            self.quiet_seconds = 0
        end = data.find(b"\r\n\r\n")
        self._header_bytes += len(data) if end < 0 else end
        self._headers_ended = end >= 0


class HttpServer:
    """At its limit it closes a connection that is doing nothing. If there is none, new ones wait in the backlog."""

    def __init__(
        self, manager: web.Server, listener: socket.socket, limit: int, tls: ssl.SSLContext | None
    ) -> None:
        self._tls = tls
        self._manager = manager
        self._listener = listener
        self._limit = limit
        self._log = _server_log()
        self._room = asyncio.Event()
        self.connections = set[Connection]()

    @property
    def full(self) -> bool:
        return len(self.connections) >= self._limit

    def forget(self, connection: Connection) -> None:
        self.connections.discard(connection)
        self._room.set()

    async def accept(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                client = await accept(self._listener)
            except OSError as error:
                if error.errno in SHORTAGES:
                    log.warning("Can't accept an HTTP connection: %s", error)
                await asyncio.sleep(1 if error.errno in SHORTAGES else 0)  # any other error is one client's
                continue
            try:
                await self._make_room()
                await loop.connect_accepted_socket(self._new_connection, client)
            except OSError:  # the client has gone already
                client.close()
            except asyncio.CancelledError:
                client.close()
                raise

    async def sweep(self) -> None:
        while True:
            await asyncio.sleep(1 / SWEEPS_A_SECOND)
            for connection in list(self.connections):
                connection.sweep()
            self._room.set()

    async def _make_room(self) -> None:
        while self.full:
            quiet = [connection for connection in self.connections if connection.evictable]
            if quiet:
                max(quiet, key=lambda connection: (connection.owes_bytes, connection.quiet_seconds)).abort()
            else:
                self._room.clear()
                await self._room.wait()

    def _new_connection(self) -> asyncio.BaseProtocol:
        connection = Connection(self._manager, self, logger=self._log, access_log=None)
        if self._tls is None:
            return connection
        return TlsLayer(
            connection, self._tls, connection.opened, lambda: self.forget(connection), UNREAD_SECONDS
        )


@contextlib.asynccontextmanager
async def serving(
    app: web.Application, listener: socket.socket, limit: int, tls: ssl.SSLContext | None = None
) -> AsyncIterator[HttpServer]:
    """Serves the application. On the way out, it ends open requests."""
    # With `handler_cancellation`, a client that hangs up cancels its handler, and so its sequences.
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.5)
    await runner.setup()
    assert runner.server
    listener.setblocking(False)
    listener.listen(BACKLOG)
    server = HttpServer(runner.server, listener, limit, tls)
    tasks = [asyncio.create_task(server.accept()), asyncio.create_task(server.sweep())]
    try:
        yield server
    finally:
        await stop_all(tasks)
        await runner.cleanup()
        if tls:  # aiohttp knows of none that is in its handshake, and waits for none to finish closing
            for connection in list(server.connections):
                connection.abort()


def _server_log() -> logging.Logger:
    """Makes a logger for aiohttp, whose own report of malformed HTTP quotes the header, key and all."""
    logger = log.getChild("aiohttp")
    logger.addFilter(_brief)
    return logger


def _brief(record: logging.LogRecord) -> bool:
    if record.exc_info and isinstance(record.exc_info[1], HttpProcessingError):
        record.msg = "Refused a request that is not valid HTTP"
        record.args = ()
        record.exc_info = None
        record.levelno = logging.INFO
        record.levelname = "INFO"
    return True
