"""`ringlet adapters`"""

import json
from typing import Annotated

import typer

from cluster.cli.client import DEFAULT_URL, Client, Json
from cluster.cli.options import JsonFlag, TokenFlag, UrlFlag
from cluster.cli.table import print_table
from cluster.cli.terminal import plain
from cluster.config.paths import typed_path
from topology.sizes import show_bytes

NameArgument = Annotated[str, typer.Argument(help="What requests give as their model.")]

adapters = typer.Typer(name="adapters", help="List, load and unload LoRA adapters.", no_args_is_help=True)


@adapters.command("list")
def show(as_json: JsonFlag = False, url: UrlFlag = DEFAULT_URL, api_key: TokenFlag = None) -> None:
    """List the cluster's adapters."""
    reply = Client(url, api_key).get("/cluster/adapters")
    if as_json:
        print(json.dumps(reply, indent=2))
    elif not reply["adapters"]:
        print("There are no adapters. Add one with `ringlet adapters load NAME SOURCE`.")
    else:
        headings = ("Adapter", "Model", "State", "Routed", "Memory", "Copies", "Source")
        print_table(headings, map(_row, reply["adapters"]))
        for each in reply["adapters"]:
            if each["error"]:
                print(plain(f"{each['name']} failed on {each['error']}."))


def _row(each: Json) -> list[object]:
    routed = "yes" if each["routed"] else "no"
    memory = show_bytes(each["memory_bytes"])
    return [each["name"], each["model"], each["state"], routed, memory, each["copies"], each["source"]]


@adapters.command()
def load(
    name: NameArgument,
    source: Annotated[str, typer.Argument(help="A PEFT folder, or org/repo.")],
    # It has no variable: RINGLET_MODEL is for `serve`, and may hold a path or several models.
    model: Annotated[
        str, typer.Option(help="Its base.", metavar="NAME", show_default="the default model")
    ] = "",
    url: UrlFlag = DEFAULT_URL,
    api_key: TokenFlag = None,
) -> None:
    """Load an adapter, or replace the one of that name. A path is one on the machine of the node at --url."""
    path = typed_path(source)
    if source and path.exists():  # the daemon has another working folder
        source = str(path.absolute())
    body = {"name": name, "source": source, "model": model}
    loaded = Client(url, api_key).post("/cluster/adapters/load", body)
    when = "is ready on" if loaded["state"] == "ready" else "will load with"
    print(plain(f"{loaded['name']} {when} {loaded['model']}."))


@adapters.command()
def unload(name: NameArgument, url: UrlFlag = DEFAULT_URL, api_key: TokenFlag = None) -> None:
    """Remove an adapter, and every node's copy of it. Its source is left as it is."""
    unloaded = Client(url, api_key).post("/cluster/adapters/unload", {"name": name})
    print(f"{plain(unloaded['name'])} is unloaded. Its running answers go on to their end.")
