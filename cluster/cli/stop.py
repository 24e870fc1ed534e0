"""`ringlet stop`"""

from cluster.cli.options import HomeFlag
from cluster.cli.terminal import plain
from cluster.config.home import Home
from cluster.protocol.errors import SetupError


def stop(home: HomeFlag = None) -> None:
    """Stop this home's node. It drains for a few seconds; run `ringlet drain` first to wait for all answers."""
    import psutil

    from cluster.cli.detached import STOP_SECONDS, stop_process
    from cluster.config.running import running_nodes

    folders = Home.at(home)
    processes = [node.process() for node in running_nodes(folders)]
    if not any(processes):
        print(f"No node runs in {plain(folders.data)}.")
    for process in filter(None, processes):
        try:
            went_by_itself = stop_process(process)
        except psutil.AccessDenied:
            raise SetupError(f"the node, process {process.pid}, belongs to another user") from None
        if went_by_itself:
            print(f"The node has stopped (process {process.pid}).")
        else:
            print(f"The node didn't stop within {STOP_SECONDS} s, and was killed (process {process.pid}).")
