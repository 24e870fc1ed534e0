"""Network addresses: this machine's, and those that people type."""

import asyncio
import contextlib
import ipaddress

import ifaddr

from cluster.tasks import Signal

POLL_SECONDS = 2


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def own_hosts(bound: str | None) -> list[str]:
    """Returns the hosts at which peers may reach this node."""
    if bound:
        return [bound]
    found = [
        ipaddress.ip_address(ip.ip if isinstance(ip.ip, str) else ip.ip[0])
        for adapter in ifaddr.get_adapters()
        for ip in adapter.ips
    ]
    # A link-local IPv6 address means nothing without its interface.
    usable = [a for a in found if not a.is_loopback and not (a.version == 6 and a.is_link_local)]
    return [str(address) for address in sorted(usable, key=lambda a: a.version)] or ["127.0.0.1"]


class OwnAddresses:
    """This node's addresses, which change when a laptop wakes on another network."""

    def __init__(self, bound: str | None, port: int) -> None:
        self._bound = bound
        self.port = port
        self.hosts = own_hosts(bound)
        self.changed = Signal()

    @property
    def addresses(self) -> tuple[str, ...]:
        return tuple(join(host, self.port) for host in self.hosts)

    async def watch(self) -> None:
        while not self._bound:
            await asyncio.sleep(POLL_SECONDS)
            with contextlib.suppress(OSError):
                hosts = await asyncio.to_thread(own_hosts, None)
                if hosts != self.hosts:
                    self.hosts = hosts
                    self.changed.fire()
