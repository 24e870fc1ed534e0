"""Hosts in network namespaces, on a bridge that lies in a namespace too. Nothing leaves them."""

import contextlib
import ctypes
import http.client
import json
import secrets
import shutil
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support.cluster import Node


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


class Host:
    def __init__(self, namespace, address):
        self.namespace, self.address = namespace, address
        self.prefix = ("ip", "netns", "exec", namespace)

    def run(self, *command):
        subprocess.run([*self.prefix, *command], check=True, capture_output=True)

    def drop(self, *rules):
        """Drops the incoming packets that match, in place of any earlier rules."""
        if not shutil.which("nft"):
            pytest.skip("needs nftables")
        chain = "type filter hook input priority 0; " + "".join(f"{rule} drop; " for rule in rules)
        self.run("nft", f"flush ruleset; table ip test {{ chain input {{ {chain}}}; }}")

    @contextlib.contextmanager
    def entered(self):
        """Sockets that this thread opens meanwhile are this host's."""
        setns = ctypes.CDLL(None).setns
        with (
            Path("/proc/thread-self/ns/net").open() as own,
            Path("/run/netns", self.namespace).open() as other,
        ):
            assert setns(other.fileno(), 0) == 0
            try:
                yield
            finally:
                setns(own.fileno(), 0)

    def get(self, url, headers=None):
        with (
            self.entered(),
            contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=20)) as connection,
        ):
            connection.request("GET", urlsplit(url).path, headers=headers or {})
            response = connection.getresponse()
            return response.status, json.load(response)


class Network(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self._tag, self._count = f"ringlet-{secrets.token_hex(3)}", 0
        if not shutil.which("ip"):
            pytest.skip("needs iproute2")
        try:
            self._switch = self._namespace("switch")
        except subprocess.CalledProcessError:
            pytest.skip("needs the right to make network namespaces")
        ip("-n", self._switch, "link", "add", "bridge0", "up", "type", "bridge", "mcast_snooping", "0")

    def _namespace(self, name):
        ip("netns", "add", full := f"{self._tag}-{name}")
        self.callback(ip, "netns", "delete", full)
        ip("-n", full, "link", "set", "lo", "up")
        return full

    def host(self, before=()):
        """`before` are the addresses of an interface that leads nowhere, and is listed first."""
        self._count += 1
        host, port = Host(self._namespace(self._count), f"10.77.0.{self._count}"), f"port{self._count}"
        if before:
            host.run("ip", "link", "add", "early", "up", "type", "bridge")
        for address in before:
            host.run("ip", "address", "add", address, "dev", "early")
        ip("-n", self._switch, "link", "add", port, "type", "veth", "peer", "eth0", "netns", host.namespace)
        ip("-n", self._switch, "link", "set", port, "master", "bridge0", "up")
        ip("-n", host.namespace, "address", "add", f"{host.address}/24", "dev", "eth0")
        ip("-n", host.namespace, "link", "set", "eth0", "up")
        return host

    def start(self, cluster, name, *flags, host=None, **options) -> Node:
        """A daemon with the default network flags, on a host of its own."""
        host = host or self.host()
        node = cluster.start(name, *flags, network=(), prefix=host.prefix, **options)
        node.host = host
        node.status = lambda: host.get(f"{node.url}/cluster/status")[1]
        return node
