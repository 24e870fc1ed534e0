"""Who may call the HTTP API."""

import hmac
import re
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from cluster.peers.addresses import is_loopback
from cluster.protocol.errors import Forbidden, SetupError, Unauthorized

ANY = "*"
DEFAULT_PORTS = {"http": ":80", "https": ":443"}
# Containers reach this machine's loopback by the `.internal` names. Public DNS has no such domain, so no web page
# can come from one of them.
LOCAL_NAMES = {
    "localhost",
    "0.0.0.0",
    "host.docker.internal",
    "gateway.docker.internal",
    "host.containers.internal",
    "host.lima.internal",
    "host.minikube.internal",
    "host.orb.internal",
}


@dataclass(frozen=True)
class Auth:
    token: str
    always: bool  # the user chose the token, so callers on this machine need it too
    origins: tuple[str, ...] = ()  # those of --cors-origin, as they were typed

    def __post_init__(self) -> None:
        for url in self.origins:
            _origin(url)

    def shares_with(self, origin: str) -> bool:
        """Says whether a page of that origin may read replies. Under `*` any may, but it needs the token."""
        return ANY in self.origins or self._trusts(origin)

    def _trusts(self, origin: str) -> bool:
        return any(origin.lower() == _origin(url) for url in self.origins if url != ANY)

    def check(self, remote: str, headers: Mapping[str, str]) -> None:
        scheme, _, bearer = headers.get("Authorization", "").partition(" ")
        offered = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        if any(hmac.compare_digest(_bytes(token.strip()), _bytes(self.token)) for token in offered):
            return
        if self.always or not is_loopback(remote):
            raise Unauthorized(
                f"the API token is {'wrong' if any(offered) else 'missing'}. Send the node's --api-key or, if it "
                "has none, the token that `ringlet key --api` prints there, as `Authorization: Bearer TOKEN`."
            )
        # A web page can make the user's browser call loopback, directly or by rebinding its own name.
        host = headers.get("Host", "localhost")
        origin = headers.get("Origin")
        if not _names_this_machine(host):
            raise Forbidden(f"a request for Host {host!r} needs the token from `ringlet key --api`")
        if origin is not None and origin.lower() != f"http://{host.lower()}" and not self._trusts(origin):
            raise Forbidden(
                f"a request from Origin {origin!r} needs the token from `ringlet key --api`, or a node that "
                "names it with --cors-origin"
            )


def _origin(url: str) -> str:
    """Spells an origin as a browser does: in lower case, with no path and no default port."""
    if url == ANY:
        return url
    found = re.fullmatch(r"([a-z][a-z0-9+.-]*)://([^/?#@*\s]+)([/?#].*)?", url.strip().lower())
    if not found:
        raise SetupError(f"--cors-origin {url!r} must be a site such as https://chat.example.com, or *")
    return f"{found[1]}://{found[2].removesuffix(DEFAULT_PORTS.get(found[1], ''))}"


def _bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _names_this_machine(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return False
    return "@" not in host and (name in LOCAL_NAMES or is_loopback(name))
