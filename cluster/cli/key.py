"""`ringlet key`"""

from typing import Annotated

from cluster.cli.options import HomeFlag, flag
from cluster.config.home import Home
from cluster.protocol.errors import SetupError


def key(
    api: Annotated[bool, flag("api", "Print the token for HTTP callers on other machines.")] = False,
    home: HomeFlag = None,
) -> None:
    """Print the cluster key of the node that has this home."""
    from cluster.peers.trust import Trust

    folders = Home.at(home)
    secret = folders.stored_key()
    if secret is None:
        raise SetupError(
            f"there is no key in {folders.data}. `ringlet serve` makes one; "
            "if the node was started with --home, give the same --home here"
        )
    print(Trust(secret).api_token if api else secret)
