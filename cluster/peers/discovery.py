"""Finds peers' addresses over mDNS. The network sees a node's id and its key's fingerprint, no more."""

import asyncio
import errno
import logging
import platform
import socket
import time

from zeroconf import Error, IPVersion, ServiceStateChange
from zeroconf.asyncio import AsyncServiceBrowser, AsyncServiceInfo, AsyncZeroconf

from cluster.peers.addresses import OwnAddresses, join
from cluster.peers.mesh import Mesh
from cluster.peers.problems import PeerProblems
from cluster.peers.roster import Roster
from cluster.tasks import first_of, wait_at_most
from topology.state import NodeId

log = logging.getLogger(__name__)

SERVICE = "_ringlet._tcp.local."
GROUP = "224.0.0.251"
RESOLVE_MILLISECONDS = 3000
# mDNS asks less and less often. Starting afresh finds nodes again after a sleep or a partition.
RESTART_SECONDS = 60
ECHO_SECONDS = 4  # a node that hasn't heard its own announcement by then hears nobody's


class Discovery:
    def __init__(
        self, roster: Roster, fingerprint: str, own: OwnAddresses, mesh: Mesh, problems: PeerProblems
    ) -> None:
        self._roster = roster
        self._fingerprint = fingerprint
        self._own = own
        self._mesh = mesh
        self._problems = problems
        self._faults: dict[str, str] = {}  # by host, or under "" for mDNS as a whole
        self._unheard_since: float | None = time.monotonic()

    def warnings(self) -> list[str]:
        warnings = list(self._faults.values())
        if self._unheard_since is not None and time.monotonic() - self._unheard_since > ECHO_SECONDS:
            warnings.append(
                "Multicast is blocked: the node doesn't hear its own mDNS. Name another node with --peer."
            )
        return warnings

    async def run(self) -> None:
        while True:
            moved = self._own.changed.next()
            try:
                await self._session(moved)
            except* (OSError, RuntimeError, Error) as errors:
                cause = errors.exceptions[0]
                self._warn("", f"mDNS is not available ({cause}). Name another node with --peer.")
                await wait_at_most(moved, RESTART_SECONDS)

    async def _session(self, until: asyncio.Event) -> None:
        hosts = self._own.hosts
        id_changed = self._roster.id_changed.next()
        only_v6 = all(":" in host for host in hosts)
        interfaces = hosts if only_v6 else self._joinable([host for host in hosts if ":" not in host])
        # The incarnation is in the name, since a crashed daemon's records linger in caches.
        label = f"{self._roster.id}-{self._roster.incarnation[-8:]}"
        info = AsyncServiceInfo(
            SERVICE,
            f"{label}.{SERVICE}",
            port=self._own.port,
            properties={"id": self._roster.id, "cluster": self._fingerprint},
            server=f"ringlet-{label}.local.",
            parsed_addresses=hosts,
        )
        version = IPVersion.V6Only if only_v6 else IPVersion.V4Only
        async with AsyncZeroconf(interfaces, ip_version=version) as zeroconf, asyncio.TaskGroup() as tasks:

            def on_change(name: str, state_change: ServiceStateChange, **_: object) -> None:
                if state_change is not ServiceStateChange.Removed:
                    tasks.create_task(self._resolve(zeroconf, name))

            self._faults.pop("", None)
            # The name is random, so there is no need to spend a second probing for a clash.
            await zeroconf.async_register_service(info, cooperating_responders=True)
            async with AsyncServiceBrowser(zeroconf.zeroconf, SERVICE, handlers=[on_change]):
                await first_of(
                    wait_at_most(until, RESTART_SECONDS), wait_at_most(id_changed, RESTART_SECONDS)
                )

    def _joinable(self, hosts: list[str]) -> list[str]:
        """Returns the hosts that can join the multicast group. With any other, zeroconf gives up on all."""
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            for host in hosts:
                try:
                    membership = socket.inet_aton(GROUP) + socket.inet_aton(host)
                    probe.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, membership)
                    self._faults.pop(host, None)
                except OSError as error:
                    if not _is_joined_already(error):
                        self._warn(host, f"mDNS can't use the interface with {host}: {error.strerror}.")
        self._faults = {host: text for host, text in self._faults.items() if host in ("", *hosts)}
        return [host for host in hosts if host not in self._faults]

    def _warn(self, host: str, text: str) -> None:
        if self._faults.get(host) != text:
            log.warning("%s", text)
        self._faults[host] = text

    async def _resolve(self, zeroconf: AsyncZeroconf, name: str) -> None:
        try:
            info = AsyncServiceInfo(SERVICE, name)
            if await info.async_request(zeroconf.zeroconf, RESOLVE_MILLISECONDS):
                self._found(info)
                has_our_id = info.decoded_properties.get("id") == self._roster.id
                if has_our_id and self._roster.incarnation[-8:] not in name:
                    # Our own last start or, if it answers, a machine with a copy of our identity.
                    for host in info.parsed_addresses()[:1]:
                        await self._mesh.greet(join(host, info.port or 0))
        except Error:
            log.debug("The mDNS name %r breaks the rules", name)
        except Exception:  # one record must not end the search for the others
            log.exception("Can't use the mDNS record %r", name)

    def _found(self, info: AsyncServiceInfo) -> None:
        self._unheard_since = None
        node = info.decoded_properties.get("id")
        hosts = info.parsed_addresses()
        if node and hosts and info.port:
            addresses = [join(host, info.port) for host in hosts]
            if info.decoded_properties.get("cluster") == self._fingerprint:
                for address in addresses:
                    self._problems.clear(address)
                self._mesh.suggest(NodeId(node), addresses)
            else:
                self._problems.other_key(min(addresses), by_mdns=True)


def _is_joined_already(error: OSError) -> bool:
    """Says whether joining failed only because the host is a second address of the same interface."""
    if platform.system() == "Windows":
        return error.errno in (errno.EADDRINUSE, errno.EADDRNOTAVAIL)
    return error.errno == errno.EADDRINUSE
