"""Who may call the HTTP API."""

import hmac
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from cluster.errors import Forbidden, Unauthorized
from cluster.peers.addresses import is_loopback


@dataclass(frozen=True)
class Guard:
    token: str
    always: bool  # the user chose the token, so callers on this machine need it too
    origins: tuple[str, ...] = ()  # those of --cors-origin, as they were typed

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
        host, origin = headers.get("Host", "localhost"), headers.get("Origin")
        if not _names_this_machine(host):
            raise Forbidden(f"a request for Host {host!r} needs the token from `ringlet key --api`")
        if origin is not None and origin.lower() != f"http://{host.lower()}":
            raise Forbidden(f"a request from Origin {origin!r} needs the token from `ringlet key --api`")


def _bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _names_this_machine(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return False
    return "@" not in host and (name in ("localhost", "0.0.0.0") or is_loopback(name))
