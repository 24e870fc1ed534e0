"""`ringlet models`"""

import json

from rich.console import Console
from rich.table import Table
from rich.text import Text

from cluster.cli.options import JsonFlag, TokenFlag, UrlFlag
from cluster.cli.terminal import plain
from cluster.client import DEFAULT_URL, Client
from topology.sizes import show_bytes


def models(as_json: JsonFlag = False, url: UrlFlag = DEFAULT_URL, api_key: TokenFlag = None) -> None:
    """List the cluster's models, the default first."""
    reply = Client(url, api_key).get("/cluster/models")
    if as_json:
        print(json.dumps(reply, indent=2))
    elif not reply["models"]:
        print("There are no models. Add one with `ringlet load NAME`.")
    else:
        table = Table(
            "Model", "Precision", "Context", "Engine", "State", "On this node", box=None, pad_edge=False
        )
        for model in reply["models"]:
            cells = [model[key] or "-" for key in ("model", "precision", "context", "engine", "state")]
            table.add_row(
                *(Text(plain(cell), overflow="fold") for cell in cells), show_bytes(model["stored_bytes"])
            )
        Console().print(table)
