"""`ringlet key`"""

from typing import Annotated

from cluster.cli.options import HomeFlag, flag
from cluster.config.home import Home


def key(
    api: Annotated[bool, flag("api", "Print the token for HTTP callers on other machines.")] = False,
    home: HomeFlag = None,
) -> None:
    """Print the cluster key, making one if there is none."""
    from cluster.peers.trust import Trust

    with Home.at(home).key() as (secret, _):
        text = Trust(secret).api_token if api else secret
    print(text)
