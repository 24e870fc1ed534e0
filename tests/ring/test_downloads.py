"""Real daemons, and a hub that makes them wait."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.cluster import ringlet
from tests.support.hub import REPO, Hub


def test_status_shows_a_wait_and_removing_the_model_ends_its_downloads(cluster, tiny, tmp_path):
    with Hub(tiny) as hub, ThreadPoolExecutor() as threads:
        node = cluster.start("a", environment=hub.environment(tmp_path / "a"))
        hub.fault = lambda name, start: (429, {"RateLimit": '"resolvers";r=0;t=5'}) if start > 8 else None
        loading = threads.submit(ringlet, "load", REPO, "--url", node.url)
        node.wait(lambda: "rate limit" in "".join(node.status()["nodes"][0]["warnings"]), "the warning")
        hub.fault = lambda name, start: "trickle"
        node.wait(lambda: hub.dripping, "the download to go on")
        assert not node.status()["nodes"][0]["warnings"]
        assert ringlet("rm", REPO, "--url", node.url).returncode == 0
        node.wait(lambda: not hub.dripping, "the node to hang up", 10)
        assert loading.result().returncode == 1
