"""Finds the address and the token of a home's node, for a command that was given no --url."""

from pathlib import Path

from cluster.cli.client import ExpectedUrl, PinnedUrl
from cluster.config.addresses import HTTP_PORT
from cluster.config.config_file import read_config
from cluster.config.home import Home

EVERY_INTERFACE = ("", "0.0.0.0", "::")


def url_of(folder: Path | None) -> str:
    """Returns where the home's node listens or, if none runs, where its `config.toml` says that it would."""
    from cluster.config.running import running_nodes

    home = Home.at(folder)
    for node in running_nodes(home):
        if node.url:
            return PinnedUrl(node.url, node.certificate)
    values = {name: option.value for name, option in read_config(home.data).items()}
    scheme = "https" if values.get("tls_cert") else "http"
    host = values.get("host", "").strip("[]")
    if host in EVERY_INTERFACE:
        host = "127.0.0.1"
    elif ":" in host:
        host = f"[{host}]"
    return ExpectedUrl(f"{scheme}://{host}:{values.get('port') or HTTP_PORT}")


def token_of(folder: Path | None) -> str | None:
    """Returns the first `api-key` in the home's `config.toml`."""
    option = read_config(Home.at(folder).data).get("api_key")
    if option is None:
        return None
    tokens = option.value if isinstance(option.value, list) else [option.value]
    return next(iter(tokens), None)
