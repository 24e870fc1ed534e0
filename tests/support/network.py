"""Hosts in network namespaces, on a bridge that lies in a namespace too. Nothing leaves them."""

import contextlib
import json
import secrets
import shutil
import subprocess
import sys

import pytest

from tests.support.cluster import Node

_CALL = """
import json, sys, urllib.error, urllib.request
url, headers = json.loads(sys.argv[1])
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
try:
    response = opener.open(urllib.request.Request(url, None, headers), timeout=20)
except urllib.error.HTTPError as error:
    response = error
print(json.dumps([response.status, json.load(response)]))
"""


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


class Host:
    def __init__(self, namespace, address):
        self.namespace, self.address = namespace, address
        self.prefix = ("ip", "netns", "exec", namespace)

    def get(self, url, headers=None):
        command = [*self.prefix, sys.executable, "-S", "-c", _CALL, json.dumps([url, headers or {}])]
        return json.loads(subprocess.check_output(command))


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

    def host(self):
        self._count += 1
        host, port = Host(self._namespace(self._count), f"10.77.0.{self._count}"), f"port{self._count}"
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
