"""Who may call the HTTP API, and as whom."""

import hmac
import ipaddress
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from urllib.parse import urlsplit

from cluster.api.origins import ANY, names_origin, spell_origin
from cluster.config.parsers import Network
from cluster.control.access_tokens import AccessTokens, is_named_token
from cluster.peers.addresses import is_loopback
from cluster.protocol.caller import Caller
from cluster.protocol.errors import Forbidden, Unauthorized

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
    keys: tuple[str, ...]  # the owner's: each --api-key, or else the one derived from the cluster key
    always: bool  # the user chose the keys, so callers on this machine need a token too
    origins: tuple[str, ...] = ()  # those of --cors-origin, as they were typed
    _: KW_ONLY
    tokens: AccessTokens = field(default_factory=AccessTokens)
    networks: tuple[Network, ...] = ()  # whose callers are guests with no token
    hosts: tuple[str, ...] = ()  # further names of this node, in lower case
    scheme: str = "http"

    def __post_init__(self) -> None:
        for url in self.origins:
            spell_origin(url)

    def shares_with(self, origin: str) -> bool:
        """Says whether a page of that origin may read replies. Under `*` any may, but it needs a token."""
        return ANY in self.origins or self._trusts(origin)

    def _trusts(self, origin: str) -> bool:
        return any(names_origin(url, origin) for url in self.origins)

    def check(self, remote: str, headers: Mapping[str, str]) -> Caller:
        """Returns the caller, or raises Unauthorized or Forbidden."""
        scheme, _, bearer = headers.get("Authorization", "").partition(" ")
        offered = [bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "").strip()]
        if any(hmac.compare_digest(_bytes(token), _bytes(key)) for token in offered for key in self.keys):
            return Caller(admin=True)
        named = [token for token in offered if is_named_token(token)]
        if named:  # it is never taken for a placeholder, or revoking it would make a local guest the owner
            return self._holder(named[0])
        if is_loopback(remote) and not self.always:
            caller = Caller(admin=True)
        elif self._is_in_networks(remote):
            caller = Caller(admin=False, id=remote)
        else:
            raise Unauthorized(
                f"the API token is {'wrong' if any(offered) else 'missing'}. Send one from `ringlet token add`, "
                "the node's --api-key or, if it has none, the token that `ringlet key --api` prints there, as "
                "`Authorization: Bearer TOKEN`."
            )
        self._check_page(headers, caller)
        return caller

    def _holder(self, secret: str) -> Caller:
        caller = self.tokens.caller_of(secret)
        if caller is None:
            raise Unauthorized("the API token was revoked, or is not one of this cluster's")
        return caller

    def _is_in_networks(self, remote: str) -> bool:
        address = _address(remote)
        return address is not None and any(address in network for network in self.networks)

    def _check_page(self, headers: Mapping[str, str], caller: Caller) -> None:
        """Refuses a web page that makes a trusted machine's browser call, directly or by rebinding its own name."""
        host = headers.get("Host", "localhost")
        origin = headers.get("Origin")
        name = _name_in(host)
        is_known = name in LOCAL_NAMES or is_loopback(name) or name.removesuffix(".") in self.hosts
        # A guest on the network calls the node by its address, and a page can't rebind an address.
        is_guest_by_address = not caller.admin and _address(name) is not None
        if not (is_known or is_guest_by_address):
            raise Forbidden(
                f"a request for Host {host!r} needs the token from `ringlet key --api`, or a node that names it "
                "with --allow-host"
            )
        if origin is None or origin.lower() == f"{self.scheme}://{host.lower()}":
            return
        if not self._trusts(origin):
            raise Forbidden(
                f"a request from Origin {origin!r} needs the token from `ringlet key --api`, or a node that "
                "names it with --cors-origin"
            )


def _bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _name_in(host: str) -> str:
    """Returns the name in a `Host` header, or "" if the header is malformed."""
    if "@" in host:
        return ""
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""
