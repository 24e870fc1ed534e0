"""The values of `--cors-origin`, and the origins that they admit."""

import re

from cluster.protocol.errors import SetupError

ANY = "*"
DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def spell_origin(url: str) -> str:
    """Spells an origin as a browser does: in lower case, with no path and no default port.

    A program's own scheme may have `*` for its host, since an editor gives each of its views a random one.
    """
    if url == ANY:
        return url
    found = re.fullmatch(r"([a-z][a-z0-9+.-]*)://([^/?#@*\s]+|\*)([/?#].*)?", url.strip().lower())
    if not found or (found[2] == ANY and found[1] in DEFAULT_PORTS):
        raise SetupError(
            f"--cors-origin {url!r} must be a site such as https://chat.example.com, a program's scheme such as "
            "vscode-webview://*, or *"
        )
    return f"{found[1]}://{found[2].removesuffix(DEFAULT_PORTS.get(found[1], ''))}"


def names_origin(url: str, origin: str) -> bool:
    """Says whether a value names the origin or its scheme. `*` alone names none."""
    spelled = spell_origin(url)
    if spelled.endswith(f"://{ANY}"):
        return origin.lower().startswith(spelled.removesuffix(ANY))
    return spelled != ANY and origin.lower() == spelled
