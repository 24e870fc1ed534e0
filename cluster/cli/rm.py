"""`ringlet rm`"""

from cluster.cli.client import DEFAULT_URL, Client
from cluster.cli.options import ModelArgument, TokenFlag, UrlFlag
from cluster.cli.terminal import plain


def rm(name: ModelArgument, url: UrlFlag = DEFAULT_URL, api_key: TokenFlag = None) -> None:
    """Unload a model, and delete Ringlet's copy of it on every node. Your own files are left alone."""
    model = Client(url, api_key).post("/cluster/remove", {"model": name})
    print(f"{plain(model['model'])} is removed.")
