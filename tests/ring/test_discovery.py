"""Who finds whom, and who is kept out."""

import grpc
import pytest

from cluster.peers import ringlet_pb2 as pb
from cluster.peers.ringlet_pb2_grpc import NodeStub
from cluster.peers.trust import NODE_NAME, Trust
from tests.support.cluster import KEY
from tests.support.network import Network

OTHER_KEY = "another cluster's key"


def test_hosts_meet_by_mdns_alone_and_one_with_another_key_never_joins(cluster, tiny):
    with Network() as network:
        stranger = network.start(cluster, "stranger", key=OTHER_KEY)
        a, b = network.start(cluster, "a", "--model", tiny), network.start(cluster, "b")
        cluster.ready(2, "a", "b")
        assert b.peer_address == f"{b.host.address}:7465"
        a.wait(lambda: f"{stranger.host.address} has another cluster key" in a.log, "the warning")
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
    stranger.wait(lambda: "it has another cluster key" in stranger.log, "the warning", 30)
    assert node.alive() == ["a"]
