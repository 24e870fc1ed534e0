"""`ringlet pull`"""

from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn

from cluster.cli.client import DEFAULT_URL, Client
from cluster.cli.load import absolute
from cluster.cli.options import HomeFlag, TokenFlag, UrlFlag
from cluster.cli.own_node import some_node
from cluster.cli.terminal import plain
from cluster.protocol.errors import SetupError


def pull(
    name: Annotated[str, typer.Argument(help="A short name, org/repo or a hub address, with :q4 and so on.")],
    home: HomeFlag = None,
    url: UrlFlag = DEFAULT_URL,
    api_key: TokenFlag = None,
) -> None:
    """Download a model to the node at --url, without loading it. A request then loads it."""
    client = Client(url, api_key)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn(binary_units=True))
    model = None
    with some_node(client, home, api_key), Progress(*columns, console=Console(stderr=True)) as progress:
        bar = progress.add_task(plain(name), visible=False)
        for line in client.lines("/api/pull", {"model": absolute(name)}):
            if "total" in line:
                progress.update(bar, total=line["total"], completed=line["completed"], visible=True)
            model = line.get("model")
    if not model:
        raise SetupError(f"{client.url} didn't finish the download; pull again to go on with it")
    print(f"{plain(model)} is pulled.")
