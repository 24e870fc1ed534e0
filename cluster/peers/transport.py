"""gRPC channels and servers, with mutual TLS and the options that both ends must share."""

import logging

import grpc

from cluster.peers.trust import NODE_NAME, Certificates

MAX_MESSAGE_BYTES = 64 << 20  # a frame of 512 rows, 16,384 wide, at f32 is half of this
_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    # Finds a connection that died in silence, beneath a call that has no deadline: a ping after 10 s, and
    # 10 s for its answer. It is `ping_timeout_ms` that ends that wait, and its default is a minute.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
)
_CLIENT_OPTIONS = (
    *_OPTIONS,
    ("grpc.ssl_target_name_override", NODE_NAME),
    # Channels to one address would otherwise share one TCP connection.
    ("grpc.use_local_subchannel_pool", 1),
    # Peers are called directly, whatever proxy the environment names.
    ("grpc.enable_http_proxy", 0),
    ("grpc.address_http_proxy_enabled_addresses", ""),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.enable_retries", 0),
)


def _target(address: str) -> str:
    return f"{'ipv6' if address.startswith('[') else 'ipv4'}:{address}"


def _is_news(record: logging.LogRecord) -> bool:
    """Drops the traceback that gRPC logs when it can't reply to a lost peer. The roster reports that loss."""
    unsent = record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError)
    return not (unsent and "/ringlet.Node/" in record.getMessage())


class Transport:
    def __init__(self, certificates: Certificates) -> None:
        self._certificates = certificates

    def channel(self, address: str) -> grpc.aio.Channel:
        """Opens a channel on a TCP connection of its own, so that no job or frame delays a heartbeat."""
        return grpc.aio.secure_channel(_target(address), self._credentials(), _CLIENT_OPTIONS)

    def blocking_channel(self, address: str) -> grpc.Channel:
        return grpc.secure_channel(_target(address), self._credentials(), _CLIENT_OPTIONS)

    def _credentials(self) -> grpc.ChannelCredentials:
        own = self._certificates
        return grpc.ssl_channel_credentials(own.authority, own.private_key, own.certificate)

    def server(self) -> grpc.aio.Server:
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_news)
        # By default two daemons would share one port, and each get half of the other's calls.
        return grpc.aio.server(options=(*_OPTIONS, ("grpc.so_reuseport", 0)))

    def listen(self, server: grpc.aio.Server, address: str) -> int:
        """Binds the server to the address and returns the port, or raises OSError."""
        own = self._certificates
        credentials = grpc.ssl_server_credentials(
            [(own.private_key, own.certificate)], own.authority, require_client_auth=True
        )
        try:
            return server.add_secure_port(address, credentials)
        except RuntimeError:
            raise OSError("the port is taken, or the address is not this machine's") from None
