"""`ringlet token`"""

import json
import sys
from datetime import datetime
from typing import Annotated

import typer

from cluster.cli.client import DEFAULT_URL, Client, Json
from cluster.cli.options import JsonFlag, TokenFlag, UrlFlag
from cluster.cli.table import print_table
from cluster.cli.terminal import plain

NameArgument = Annotated[str, typer.Argument(help="Whose token it is.")]

token = typer.Typer(name="token", help="Add, list and revoke named tokens.", no_args_is_help=True)


@token.command()
def add(
    name: NameArgument,
    # It has no variable, so that no token becomes an admin's by accident.
    admin: Annotated[bool, typer.Option("--admin", help="Let it manage models and tokens.")] = False,
    url: UrlFlag = DEFAULT_URL,
    api_key: TokenFlag = None,
) -> None:
    """Make a token for the whole cluster, and print it. It can't be shown again."""
    reply = Client(url, api_key).post("/cluster/tokens/add", {"name": name, "admin": admin})
    print(reply["token"])
    _warn(reply)


@token.command("list")
def show(as_json: JsonFlag = False, url: UrlFlag = DEFAULT_URL, api_key: TokenFlag = None) -> None:
    """List the tokens, with their usage since each node started."""
    reply = Client(url, api_key).get("/cluster/tokens")
    if as_json:
        print(json.dumps(reply, indent=2))
    elif not reply["tokens"]:
        print("There are no named tokens. Add one with `ringlet token add NAME`.")
    else:
        headings = ("Name", "Role", "Added", "Requests", "Prompt tokens", "Completion tokens")
        print_table(headings, map(_row, reply["tokens"]))


def _row(each: Json) -> list[object]:
    role = "admin" if each["admin"] else "guest"
    added = datetime.fromisoformat(each["created"]).astimezone().date()
    return [each["name"], role, added, each["requests"], each["prompt_tokens"], each["completion_tokens"]]


@token.command()
def revoke(name: NameArgument, url: UrlFlag = DEFAULT_URL, api_key: TokenFlag = None) -> None:
    """Revoke a token on every node, and end its running answers."""
    reply = Client(url, api_key).post("/cluster/tokens/revoke", {"name": name})
    print(f"The token of {plain(reply['name'])} is revoked.")
    _warn(reply)


def _warn(reply: Json) -> None:
    for warning in reply["warnings"]:
        print(plain(warning), file=sys.stderr)
