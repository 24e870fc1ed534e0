"""`ringlet unload`"""

from cluster.cli.client import DEFAULT_URL, Client
from cluster.cli.options import ModelArgument, TokenFlag, UrlFlag
from cluster.cli.terminal import plain


def unload(name: ModelArgument, url: UrlFlag = DEFAULT_URL, api_key: TokenFlag = None) -> None:
    """Free a model's memory on every node. Its weights stay on disk, and a request loads it again."""
    model = Client(url, api_key).post("/cluster/unload", {"model": name})
    print(f"{plain(model['model'])} is unloaded, once its running answers end.")
