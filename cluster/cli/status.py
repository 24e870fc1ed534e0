"""`ringlet status`"""

import contextlib
import json
import time
from collections import deque
from collections.abc import Iterator
from typing import Annotated

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from cluster.cli.client import DEFAULT_URL, Client, Json, NoAnswer
from cluster.cli.options import JsonFlag, TokenFlag, UrlFlag, flag
from cluster.cli.picture import draw
from cluster.cli.terminal import plain

POLL_SECONDS = 1
BUSY_POLLS = 3  # a peer's counters come once a heartbeat, so a busy share over one poll would flicker
EVENTS_SHOWN = 6


def status(
    as_json: JsonFlag = False,
    watch: Annotated[
        bool, flag("watch", "Keep it up to date, with the latest events, until Ctrl-C.")
    ] = False,
    url: UrlFlag = DEFAULT_URL,
    api_key: TokenFlag = None,
) -> None:
    """Show the nodes, their memory and links, and who holds which layers."""
    client = Client(url, api_key)
    console = Console()
    state = client.status()
    if not watch:
        if as_json:
            print(json.dumps(state, indent=2))
        else:
            console.print(draw(state))
        return
    with contextlib.suppress(KeyboardInterrupt):
        while as_json:
            print(json.dumps(state), flush=True)
            time.sleep(POLL_SECONDS)
            state = client.status()
        if console.is_interactive:
            with Live(console=console, auto_refresh=False) as live:
                for picture in _pictures(client, state):
                    live.update(picture, refresh=True)
        else:  # a pipe can't be drawn over
            for picture in _pictures(client, state):
                console.print(picture, "")


def _pictures(client: Client, first: Json) -> Iterator[RenderableType]:
    """Yields a picture a second, and outlasts a restart of the node."""
    recent = deque([first], maxlen=BUSY_POLLS + 1)
    picture = draw(first)
    while True:
        try:
            recent.append(client.status())
            picture = draw(recent[-1], recent[0], client.get("/cluster/events")["events"][-EVENTS_SHOWN:])
            yield picture
        except NoAnswer:
            yield Group(
                Text(f"{plain(client.url)} doesn't answer. This is what it last said.\n", "red"), picture
            )
        time.sleep(POLL_SECONDS)
