"""`ringlet drain` and `ringlet resume`"""

from pathlib import Path
from typing import Annotated

from rich.console import Console

from cluster.cli.client import DEFAULT_URL, Client, ExpectedUrl, Json
from cluster.cli.options import HomeFlag, TokenFlag, url_option
from cluster.cli.terminal import plain
from cluster.config.home import Home
from cluster.protocol.errors import SetupError

NodeUrlFlag = Annotated[str, url_option("The node itself.")]


def drain(home: HomeFlag = None, url: NodeUrlFlag = DEFAULT_URL, api_key: TokenFlag = None) -> None:
    """Hand this node's layers and KV to the others, and wait for its answers, so that it can leave."""
    _require_node(home, url)
    with Console(stderr=True).status("Handing over layers, and waiting for answers to end"):
        drained = Client(url, api_key).post("/cluster/drain", {})
    for moved in drained["moved"]:
        print(plain(_arrival(moved)))
    print(f"Node {plain(drained['node'])} is drained. `ringlet resume` brings it back.")
    if drained["open_requests"]:
        print(
            f"Its clients have begun {drained['open_requests']} more requests, which it passes on while it runs. "
            "Send them to another node before it leaves."
        )


def resume(home: HomeFlag = None, url: NodeUrlFlag = DEFAULT_URL, api_key: TokenFlag = None) -> None:
    """Offer a drained node's memory to the cluster again."""
    _require_node(home, url)
    resumed = Client(url, api_key).post("/cluster/resume", {})
    print(f"Node {plain(resumed['node'])} offers its memory again.")


def _require_node(home: Path | None, url: str) -> None:
    """Refuses a named home in which no node serves, since another home's node may have its port."""
    if home is not None and isinstance(url, ExpectedUrl):
        raise SetupError(f"no node serves in {Home.at(home).data}; name another with --home or --url")


def _arrival(moved: Json) -> str:
    text = f"{moved['model']} now runs on {', '.join(moved['nodes'])}"
    if moved["reduced"]:
        text += ", without room for a full context"
    if moved["offloaded"]:
        text += ", with its experts on disk"
    return f"{text}."
