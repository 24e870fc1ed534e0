"""`ringlet search`"""

import json
from typing import Annotated

import typer

from cluster.cli.client import DEFAULT_URL, Client, Json
from cluster.cli.options import HomeFlag, JsonFlag, TokenFlag, UrlFlag
from cluster.cli.own_node import some_node
from cluster.cli.table import print_table
from cluster.cli.terminal import plain
from topology.sizes import show_bytes


def search(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[WORDS]", help="With none, the hub is not asked.", show_default=False),
    ] = None,
    as_json: JsonFlag = False,
    home: HomeFlag = None,
    url: UrlFlag = DEFAULT_URL,
    api_key: TokenFlag = None,
) -> None:
    """Find recommended and local models, and the hub's, each with whether it fits and its likely speed."""
    client = Client(url, api_key)
    with some_node(client, home, api_key):
        reply = client.post("/cluster/search", {"words": " ".join(words or ())})
    if as_json:
        print(json.dumps(reply, indent=2))
        return
    if reply["models"]:
        print_table(("Model", "From", "Size", "Fits", "Tokens/s", "Notes"), map(_row, reply["models"]))
        print("\nThese are guesses from each model's size. `ringlet load NAME --dry-run` plans one.")
    else:
        print("No model has those words.")
    if reply["hub_problem"]:
        print(
            f"The hub's models are missing, since its search is unavailable: {plain(reply['hub_problem'])}."
        )


def _row(model: Json) -> list[object]:
    speed = model["predicted_tokens_per_second"]
    return [
        model["model"],
        model["source"],
        show_bytes(model["weight_bytes"]),
        "yes" if model["fits"] else "no",
        f"{speed:.0f}" if speed and speed >= 10 else f"{speed:.1f}" if speed else "-",
        model["note"].partition(":")[0],
    ]
