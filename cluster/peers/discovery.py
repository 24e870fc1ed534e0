"""Finds peers' addresses over mDNS. The network sees a node's id and its key's fingerprint, no more."""

import asyncio
import ipaddress
import logging
from collections.abc import Callable

from zeroconf import Error, InterfaceChoice, IPVersion, ServiceStateChange
from zeroconf.asyncio import AsyncServiceBrowser, AsyncServiceInfo, AsyncZeroconf

from cluster.peers.addresses import join, own_hosts
from topology.state import NodeId

log = logging.getLogger(__name__)

SERVICE = "_ringlet._tcp.local."
RESOLVE_MILLISECONDS = 3000


class Discovery:
    def __init__(
        self,
        node: NodeId,
        incarnation: str,
        fingerprint: str,
        host: str | None,
        port: int,
        on_found: Callable[[NodeId, list[str]], None],
    ) -> None:
        self._node, self._fingerprint, self._host, self._port = node, fingerprint, host, port
        # A name of its own for each start: a crashed daemon's records linger in caches.
        self._label = f"{node}-{incarnation[:8]}"
        self._on_found = on_found
        self._strangers: set[str] = set()

    async def run(self) -> None:
        version = (
            IPVersion.V6Only
            if self._host and ipaddress.ip_address(self._host).version == 6
            else IPVersion.V4Only
        )
        try:
            zeroconf = AsyncZeroconf([self._host] if self._host else InterfaceChoice.All, ip_version=version)
        except (OSError, RuntimeError, Error) as error:
            log.warning("mDNS is not available (%s). Name other nodes with --peer.", error)
            return
        async with zeroconf:
            info = AsyncServiceInfo(
                SERVICE,
                f"{self._label}.{SERVICE}",
                port=self._port,
                properties={"id": self._node, "cluster": self._fingerprint},
                server=f"ringlet-{self._label}.local.",
                parsed_addresses=own_hosts(self._host),
            )
            # The name is random, so there is no need to spend a second probing for a clash.
            await zeroconf.async_register_service(info, cooperating_responders=True)
            await self._browse(zeroconf)

    async def _browse(self, zeroconf: AsyncZeroconf) -> None:
        async def resolve(name: str) -> None:
            info = AsyncServiceInfo(SERVICE, name)
            if await info.async_request(zeroconf.zeroconf, RESOLVE_MILLISECONDS):
                self._found(info)

        async with asyncio.TaskGroup() as tasks:

            def on_change(name: str, state_change: ServiceStateChange, **_: object) -> None:
                if state_change is not ServiceStateChange.Removed:
                    tasks.create_task(resolve(name))

            async with AsyncServiceBrowser(zeroconf.zeroconf, SERVICE, handlers=[on_change]):
                await asyncio.Future()

    def _found(self, info: AsyncServiceInfo) -> None:
        node, hosts = info.decoded_properties.get("id"), info.parsed_addresses()
        if not (node and hosts and info.port):
            return
        if info.decoded_properties.get("cluster") == self._fingerprint:
            self._on_found(NodeId(node), [join(host, info.port) for host in hosts])
        elif hosts[0] not in self._strangers:
            self._strangers.add(hosts[0])
            log.warning(
                "A node at %s has another cluster key. To join it, "
                "start it with the key that `ringlet key` prints here.",
                hosts[0],
            )
