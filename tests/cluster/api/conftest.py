import pytest

from tests.support.cluster import Cluster
from tests.support.models import END_OF_TURN, scripted_llama

# A chat's prompt ends in ">". Every byte of a script is different.
SCRIPTS = [*">Hi 🦙龘!".encode(), END_OF_TURN], b"123451"


@pytest.fixture(scope="session")
def served(tiny, tmp_path_factory):
    """Two nodes that share `scripted`, the default, and `tiny`. Gives the one that is not the head."""
    folder = tmp_path_factory.mktemp("api")
    with Cluster(folder) as cluster:
        scripted = scripted_llama(folder / "scripted", *SCRIPTS)
        cluster.start("a", "--model", f"{scripted}:f32", "--model", f"{tiny}:f32", "--memory", "2G")
        node = cluster.start("b", "--memory", "1800M", join="a")

        def shapes():
            return [(d["state"], [s["node"] for s in d["stages"]]) for d in node.status()["deployments"]]

        node.wait(lambda: shapes() == [("ready", ["a", "b"])] * 2, "both models")
        yield node
