"""Flags that several commands share. One that `flag` makes is also a RINGLET_* variable."""

import os
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from cluster.cli.home_node import token_of, url_of
from cluster.config.flags import Flag, Takes
from cluster.config.settings import FLAGS

_ASKS_OWN_NODE = "ringlet.asks_own_node"
_TYPES: dict[Takes, Any] = {
    Takes.TEXT: str,
    Takes.TEXT_OR_PATH: str,
    Takes.PATH: Path,
    Takes.NUMBER: int,
    Takes.NOTHING: bool,
}


def flag(name: str, help: str, **settings: Any) -> Any:
    return typer.Option(
        f"--{name}", envvar=f"RINGLET_{name.upper().replace('-', '_')}", help=help, **settings
    )


def typer_option(described: Flag) -> Any:
    settings: dict[str, Any] = {"metavar": described.metavar, "show_default": described.shown_default or True}
    limits = described.limits
    if limits:
        # typer's bounds are inclusive. `settings_from` refuses the edge of one that is not.
        settings["min"] = limits.gt if limits.ge is None else limits.ge
        settings["max"] = limits.lt if limits.le is None else limits.le
    if not described.splits_variable:
        settings["callback"] = _unsplit(f"RINGLET_{described.name.upper()}")
    return flag(described.dashed, described.help, **settings)


def _unsplit(variable: str) -> Callable[[list[str] | None], list[str] | None]:
    """Returns a callback that undoes typer's splitting of the variable at white space."""

    def whole(values: list[str] | None) -> list[str] | None:
        text = os.environ.get(variable)
        return [text] if text and text.split() == list(values or ()) else values

    return whole


def typer_type(described: Flag) -> Any:
    members = {choice: choice for choice in described.choices}
    one: Any = StrEnum(described.name, members) if members else _TYPES[described.takes]
    return (list[one] if described.repeatable else one) | None


def is_given(invocation: typer.Context, name: str) -> bool:
    """Says whether a flag or a variable has set the parameter."""
    source = invocation.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"


def url_option(help: str) -> Any:
    return flag("url", help, metavar="URL", show_default="this home's node", callback=_url_or_homes)


def _home_of(invocation: typer.Context) -> Path | None:
    """Flags that were typed are parsed before all others, so a `--home` is known by now."""
    folder = invocation.params.get("home") or os.environ.get("RINGLET_HOME")
    return Path(folder) if folder else None


def _url_or_homes(invocation: typer.Context, url: str) -> str:
    if is_given(invocation, "url"):
        return url
    invocation.meta[_ASKS_OWN_NODE] = True
    return url_of(_home_of(invocation))


def _token_or_homes(invocation: typer.Context, token: str | None) -> str | None:
    """The home's token is sent to the home's node alone, and never to a `--url`."""
    if token is None and invocation.meta.get(_ASKS_OWN_NODE):
        return token_of(_home_of(invocation))
    return token


HomeFlag = Annotated[Path | None, typer_option(FLAGS["home"])]
UrlFlag = Annotated[str, url_option("Any node of the cluster.")]
TokenFlag = Annotated[
    str | None, flag("api-key", "The node's token, if it needs one.", metavar="KEY", callback=_token_or_homes)
]
JsonFlag = Annotated[bool, flag("json", "Print JSON, for scripts.")]
ModelArgument = Annotated[str, typer.Argument(help="As `ringlet models` lists it.")]
