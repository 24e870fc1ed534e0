"""TLS beneath an HTTP connection."""

import asyncio
import json
import ssl
from asyncio.sslproto import SSLProtocol
from collections.abc import Callable

HANDSHAKE_RECORD = 0x16  # the first byte that a TLS client sends

_ADVICE = json.dumps({"error": {"message": "this node serves HTTPS; begin its URL with https://"}}).encode()
NOT_TLS = (
    b"HTTP/1.1 400 Bad Request\r\nContent-Type: application/json\r\nConnection: close\r\n"
    b"Content-Length: %d\r\n\r\n%s" % (len(_ADVICE), _ADVICE)
)


class TlsLayer(SSLProtocol):
    """asyncio's TLS, which also reports the TCP connection's start and end.

    With `ssl=`, asyncio hides a connection until its handshake ends, so no limit could count or close it.
    """

    max_size = 1 << 15  # of each connection's read buffer

    def __init__(
        self,
        inner: asyncio.Protocol,
        context: ssl.SSLContext,
        on_open: Callable[[asyncio.Transport], None],
        on_close: Callable[[], None],
        patience: int,
    ) -> None:
        """`patience` is in seconds. It replaces asyncio's own limits, which would end before the server's."""
        super().__init__(
            asyncio.get_running_loop(),
            inner,
            context,
            waiter=None,  # type: ignore[arg-type]
            server_side=True,
            ssl_handshake_timeout=patience,
            ssl_shutdown_timeout=patience,
        )
        self._on_open = on_open
        self._on_close = on_close
        self._is_tls = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._tcp = transport
        self._on_open(transport)
        super().connection_made(transport)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._on_close()
        super().connection_lost(exc)

    def buffer_updated(self, nbytes: int) -> None:
        if self._is_tls or self.get_buffer(nbytes)[0] == HANDSHAKE_RECORD:
            self._is_tls = True
            super().buffer_updated(nbytes)
        elif not self._tcp.is_closing():
            self._tcp.write(NOT_TLS)
            self._tcp.close()
