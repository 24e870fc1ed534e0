"""Flags that several commands share. Each flag is also a RINGLET_* variable."""

from pathlib import Path
from typing import Annotated, Any

import typer


def flag(name: str, help: str, **settings: Any) -> Any:
    return typer.Option(
        f"--{name}", envvar=f"RINGLET_{name.upper().replace('-', '_')}", help=help, **settings
    )


HomeFlag = Annotated[
    Path | None,
    flag(
        "home",
        "Folder for the identity, key and weights.",
        metavar="DIR",
        show_default="the platform's folders",
    ),
]
UrlFlag = Annotated[str, flag("url", "Any node of the cluster.", metavar="URL")]
TokenFlag = Annotated[str | None, flag("api-key", "The node's token, if it needs one.", metavar="KEY")]
JsonFlag = Annotated[bool, flag("json", "Print JSON, for scripts.")]
ModelArgument = Annotated[str, typer.Argument(help="As `ringlet models` lists it.")]
