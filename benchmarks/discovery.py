"""How long two daemons in separate network namespaces take to meet by mDNS. It needs root."""

import tempfile
import time
from pathlib import Path
from statistics import median

from tests.support.cluster import Cluster
from tests.support.network import Network


def meeting_seconds() -> float:
    """From the second daemon's banner until each has logged the other's arrival."""
    with tempfile.TemporaryDirectory() as folder, Network() as network, Cluster(Path(folder)) as cluster:
        first = network.start(cluster, "a")
        first.status()
        second = network.start(cluster, "b")
        second.wait(lambda: "API" in second.log, "the banner")
        start = time.monotonic()
        second.wait(lambda: "Node b joined" in first.log and "Node a joined" in second.log, "the meeting")
        return time.monotonic() - start


if __name__ == "__main__":
    times = [meeting_seconds() for _ in range(5)]
    print(f"They met in {median(times):.2f} s (median of {len(times)}; the slowest took {max(times):.2f} s).")
