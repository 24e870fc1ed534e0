"""`ringlet models`"""

import json

from cluster.cli.client import DEFAULT_URL, Client
from cluster.cli.options import JsonFlag, TokenFlag, UrlFlag
from cluster.cli.table import print_table
from cluster.cli.terminal import plain
from topology.sizes import show_bytes


def models(as_json: JsonFlag = False, url: UrlFlag = DEFAULT_URL, api_key: TokenFlag = None) -> None:
    """List the cluster's models, the default first."""
    reply = Client(url, api_key).get("/cluster/models")
    if as_json:
        print(json.dumps(reply, indent=2))
    elif not reply["models"]:
        print("There are no models. Add one with `ringlet load NAME`.")
    else:
        keys = ("model", "precision", "context", "engine", "state")
        print_table(
            (*map(str.capitalize, keys), "On this node"),
            ([*(m[key] or "-" for key in keys), show_bytes(m["stored_bytes"])] for m in reply["models"]),
        )
        for model in reply["models"]:
            if model.get("copies"):
                print(plain(f"{model['model']} is also called {', '.join(model['copies'])}."))
