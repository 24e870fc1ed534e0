"""Who finds whom, and who is kept out."""

import shutil
import signal

import grpc
import pytest

from cluster import __version__
from cluster.peers import ringlet_pb2 as pb
from cluster.peers.ringlet_pb2_grpc import NodeStub
from cluster.peers.trust import NODE_NAME, Trust
from tests.support.cluster import KEY, patched, ringlet
from tests.support.network import Network

OTHER_KEY = "another cluster's key"


def test_hosts_meet_by_mdns_alone_and_one_with_another_key_never_joins(cluster, tiny):
    with Network() as network:
        stranger = network.start(cluster, "stranger", key=OTHER_KEY)
        a, b = network.start(cluster, "a", "--model", tiny), network.start(cluster, "b")
        cluster.ready(2, "a", "b")
        assert b.peer_address == f"{b.host.address}:7465"
        a.wait(lambda: f"{stranger.host.address}:7465 has another cluster key" in a.problems(), "the warning")
        assert a.alive() == b.alive() == ["a", "b"] and stranger.alive() == ["stranger"]

        models = f"http://{a.host.address}:7464/v1/models"
        assert (
            b.host.get(models)[0] == b.host.get(models, {"x-api-key": Trust(OTHER_KEY).api_token})[0] == 401
        )
        assert b.host.get(models, {"Authorization": f"Bearer {Trust(KEY).api_token}"})[0] == 200


def test_grpc_calls_need_a_certificate_from_the_key(cluster):
    node = cluster.start("a")
    ours, theirs = Trust(KEY).certificates(), Trust(OTHER_KEY).certificates()

    def call(channel):
        with channel:
            return NodeStub(channel).Release(pb.PlanRef(), timeout=20).name

    def secure(*own):
        credentials = grpc.ssl_channel_credentials(ours.authority, *own)
        return grpc.secure_channel(
            node.peer_address, credentials, [("grpc.ssl_target_name_override", NODE_NAME)]
        )

    assert call(secure(ours.private_key, ours.certificate)) == "a"
    for channel in (
        secure(theirs.private_key, theirs.certificate),
        secure(),
        grpc.insecure_channel(node.peer_address),
    ):
        with pytest.raises(grpc.RpcError) as caught:
            call(channel)
        assert caught.value.code() is grpc.StatusCode.UNAVAILABLE

    stranger = cluster.start("stranger", join="a", key=OTHER_KEY)
    stranger.wait(lambda: "has another cluster key" in stranger.log, "the warning", 30)
    assert node.alive() == ["a"]


def doctor(node):
    result = ringlet("doctor", "--url", node.url, prefix=node.host.prefix)
    assert result.returncode == 1
    return result.stdout


def test_three_machines_started_without_a_key_each_say_so(cluster):
    with Network() as network:
        nodes = [network.start(cluster, name, key=None) for name in "abc"]
        for node in nodes:
            others = [
                f"{other.host.address}:7465 has another cluster key" for other in nodes if other is not node
            ]
            node.wait(
                lambda n=node, o=others: all(text in n.problems() and text in n.log for text in o), "both", 20
            )
        assert "ringlet serve --key KEY" in doctor(nodes[0])


def test_dead_addresses_and_an_interface_without_multicast_are_passed_over(cluster):
    with Network() as network:
        # Its first interface is a VPN to nowhere, and its last can't join the multicast group.
        host = network.host(before=["10.78.0.1/24", "fe80::1/64"])
        host.run("ip", "link", "add", "late", "up", "type", "bridge")
        host.run("ip", "address", "add", "10.79.0.1/24", "dev", "late")
        host.run("sysctl", "net.ipv4.igmp_max_memberships=2")
        other = network.host()
        other.run("ip", "route", "add", "default", "via", host.address)
        host.drop("ip daddr { 10.78.0.1, 10.79.0.1 }")
        a, b = network.start(cluster, "a", host=host), network.start(cluster, "b", host=other)
        assert a.peer_address == "10.78.0.1:7465"
        b.wait(lambda: a.alive() == b.alive() == ["a", "b"], "the meeting", 20)
        assert "mDNS can't use the interface with 10.79.0.1" in a.log and "fe80" not in str(b.status())


def test_without_multicast_one_peer_flag_is_enough(cluster):
    with Network() as network:
        hosts = [network.host() for _ in range(3)]
        for host in hosts:
            host.drop("udp dport 5353")
        nodes = [
            network.start(cluster, n, "--peer", hosts[0].address, host=h)
            for n, h in zip("abc", hosts, strict=True)
        ]
        nodes[0].wait(
            lambda: all(node.alive() == list("abc") for node in nodes), "all three to list all three"
        )
        nodes[0].wait(lambda: nodes[0].status()["nodes"][0]["warnings"], "the warning")
        assert "Multicast is blocked" in doctor(nodes[0])


def test_a_one_way_link_is_named_and_no_plan_uses_it(cluster, tiny):
    with Network() as network:
        (closed := network.host()).drop("tcp dport 7465")
        a, b = network.start(cluster, "a", "--model", tiny, host=closed), network.start(cluster, "b")
        a.wait(lambda: "Node b can't reach node a" in a.problems(), "a to name the link")
        b.wait(
            lambda: "Node a reaches this node, but this node can't reach it" in b.problems(),
            "b to name the link",
        )
        assert "Windows Defender Firewall" in doctor(b) and "Local Network" in doctor(a)
        assert a.wait_ready(1) and all(
            len(d["stages"]) <= 1 for n in (a, b) for d in n.status()["deployments"]
        )
        closed.drop()
        cluster.ready(2, "a", "b")


def test_a_laptop_that_wakes_with_another_address_rejoins(cluster):
    with Network() as network:
        a, b = network.start(cluster, "a"), network.start(cluster, "b")
        a.wait(lambda: a.alive() == ["a", "b"], "the meeting")
        b.process.send_signal(signal.SIGSTOP)
        b.host.run("ip", "address", "flush", "dev", "eth0")
        a.wait(lambda: a.alive() == ["a"], "the loss")
        b.host.run("ip", "address", "add", "10.77.0.99/24", "dev", "eth0")
        b.process.send_signal(signal.SIGCONT)
        a.wait(lambda: a.alive() == b.alive() == ["a", "b"], "the return", 30)
        assert a.status()["nodes"][1]["addresses"] == ["10.77.0.99:7465"]


def test_a_newer_node_joins_and_one_that_is_too_old_is_named(cluster):
    node = cluster.start("a")
    cluster.start("next", join="a", environment=patched("protocol", PROTOCOLS="2 3"))
    future = cluster.start("future", join="a", environment=patched("protocol", PROTOCOLS="3 3"))
    future.wait(
        lambda: f"Node a runs Ringlet {__version__}, which is too old" in future.problems(), "the complaint"
    )
    node.wait(lambda: node.alive() == ["a", "next"] and "future" in node.problems(), "the newer node")
    assert future.alive() == ["future"]


def test_a_clone_takes_a_new_identity_joins_and_keeps_it_over_a_restart(cluster, tiny):
    first = cluster.start("a", "--model", tiny)
    first.wait_ready(1)
    original = first.status()["self"]
    shutil.copytree(first.home / "identities", cluster.folder / "clone/identities")
    clone = cluster.start("clone", join="a")
    cluster.ready(2, "a", "clone")
    taken = clone.status()["self"]
    assert first.status()["self"] == original != taken
    assert clone.complete("Hello", 4).choices[0].text == first.complete("Hello", 4).choices[0].text

    clone.process.kill()
    clone.process.wait()
    again = cluster.start("clone", join="a")
    cluster.ready(2, "clone")
    assert again.status()["self"] == taken and "copy of this node's identity" not in again.log + first.log


def test_clones_meet_by_mdns_alone(cluster):
    with Network() as network:
        first = network.start(cluster, "a")
        first.status()
        shutil.copytree(first.home / "identities", cluster.folder / "b/identities")
        clone = network.start(cluster, "b")
        first.wait(lambda: first.alive() == clone.alive() == ["a", "b"], "the meeting", 30)
