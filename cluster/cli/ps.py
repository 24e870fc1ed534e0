"""`ringlet ps`"""

import json

from cluster.cli.client import DEFAULT_URL, Client, Json
from cluster.cli.options import JsonFlag, TokenFlag, UrlFlag
from cluster.cli.picture import replica_label
from cluster.cli.table import print_table
from topology.sizes import show_bytes


def ps(as_json: JsonFlag = False, url: UrlFlag = DEFAULT_URL, api_key: TokenFlag = None) -> None:
    """List the models that are in memory, or on their way there."""
    loaded = [each for each in Client(url, api_key).status()["deployments"] if each["stages"]]
    if as_json:
        print(json.dumps({"deployments": loaded}, indent=2))
    elif not loaded:
        print("No model is loaded. `ringlet list` shows the others.")
    else:
        headings = ("Model", "Precision", "Context", "State", "Memory", "Requests", "Nodes")
        print_table(headings, (_row(each, loaded) for each in loaded))


def _row(deployment: Json, loaded: list[Json]) -> list[object]:
    stages = deployment["stages"]
    members = [member for stage in stages for member in stage.get("members", [stage])]
    return [
        deployment["model"] + replica_label(deployment, loaded),
        *(deployment[key] for key in ("precision", "context", "state")),
        show_bytes(sum(stage["memory"] for stage in stages)),
        deployment["active_requests"],
        ", ".join(dict.fromkeys(member["node"] for member in members)),
    ]
