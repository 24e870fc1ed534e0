"""`ringlet run`"""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import Annotated

import typer

from cluster.cli.chat import (
    ImageFlag,
    MaxTokensFlag,
    QuestionArgument,
    SystemFlag,
    TemperatureFlag,
    first_message,
    new_conversation,
    talk,
)
from cluster.cli.client import DEFAULT_URL, Client
from cluster.cli.load import absolute, load_with_progress
from cluster.cli.options import HomeFlag, TokenFlag, UrlFlag
from cluster.cli.own_node import some_node
from cluster.protocol.errors import SetupError

UNLOAD_POLLS = 50
POLL_SECONDS = 0.1


def run(
    name: Annotated[
        str, typer.Argument(help="A short name such as smollm2:1.7b, org/repo, a hub address or a path.")
    ],
    question: QuestionArgument = None,
    image: ImageFlag = None,
    system: SystemFlag = None,
    temperature: TemperatureFlag = None,
    max_tokens: MaxTokensFlag = None,
    home: HomeFlag = None,
    url: UrlFlag = DEFAULT_URL,
    api_key: TokenFlag = None,
) -> None:
    """Load a model and talk to it. If no node runs, one is started until this command ends."""
    client = Client(url, api_key)
    conversation = new_conversation(client, system, temperature, max_tokens, image)
    message = first_message(question)
    with some_node(client, home, api_key) as started, _leaving_as_found(client, started):
        conversation.fields["model"] = _load(client, absolute(name))
        talk(conversation, message, home)


def _load(client: Client, name: str) -> str:
    """Returns the name for requests. An alias, an adapter or a copy needs no loading: a request wakes its model."""
    models = {model["model"] for model in client.get("/cluster/models")["models"]}
    if name not in models and any(card["id"] == name for card in client.get("/v1/models")["data"]):
        return name
    with contextlib.redirect_stdout(sys.stderr):  # a pipe gets the answer alone
        return str(load_with_progress(client, {"model": name})["model"])


@contextlib.contextmanager
def _leaving_as_found(client: Client, started: bool) -> Iterator[None]:
    """Unloads what the block loaded on a node of this command's, or its next start would load all that it ever ran."""
    before = _not_unloaded(client)
    try:
        yield
    finally:
        with contextlib.suppress(SetupError):
            if started and len(client.status()["nodes"]) == 1:
                _unload(client, _not_unloaded(client) - before)


def _unload(client: Client, names: set[str]) -> None:
    for name in names:
        client.post("/cluster/unload", {"model": name})
    for _ in range(UNLOAD_POLLS):
        time.sleep(POLL_SECONDS)  # first, so that the node has saved its catalog
        if names.isdisjoint(_not_unloaded(client)):
            return


def _not_unloaded(client: Client) -> set[str]:
    return {each["model"] for each in client.get("/cluster/models")["models"] if each["state"] != "unloaded"}
