"""This node's copy of the cluster's named tokens. Heartbeats keep the nodes' copies alike."""

import contextlib
import hashlib
import re
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from cluster.protocol.caller import Caller, Usage
from cluster.protocol.errors import InvalidRequest, NotFound
from topology.access_tokens import AccessToken, AccessTokenUsage, merge, revocation

PREFIX = "rlt-"
SECRET_BYTES = 24  # far beyond guessing, so a fast hash with no salt is enough
MAX_TOKENS = 256

_SECRET = re.compile(rf"{PREFIX}[0-9a-f]{{{2 * SECRET_BYTES}}}")


def is_named_token(text: str) -> bool:
    """Says whether the text has the form of a named token, as opposed to a key or a client's placeholder."""
    return _SECRET.fullmatch(text) is not None


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


class AccessTokens:
    def __init__(self, on_change: Callable[[], None] = lambda: None) -> None:
        self.records: tuple[AccessToken, ...] = ()  # with the revocations
        self._on_change = on_change
        self._live: dict[str, AccessToken] = {}  # by hash
        self._usage = defaultdict[str, Usage](Usage)  # by name
        self._watchers: list[tuple[str, Callable[[], None]]] = []

    def live(self) -> list[AccessToken]:
        return sorted(self._live.values(), key=lambda token: (token.name, token.created))

    def usage(self) -> tuple[AccessTokenUsage, ...]:
        """Returns this node's counts for each name that has a live token."""
        names = sorted({token.name for token in self._live.values()})
        return tuple(AccessTokenUsage(name, **vars(self._usage[name])) for name in names)

    def caller_of(self, secret: str) -> Caller | None:
        token = self._live.get(_digest(secret))
        if token is None:
            return None
        return Caller(admin=token.admin, id=token.digest, usage=self._usage[token.name])

    def add(self, name: str, admin: bool) -> str:
        """Makes a token and returns its secret, which is kept nowhere."""
        if any(token.name == name for token in self._live.values()):
            raise InvalidRequest(f"there is a token called {name!r} already; revoke it first", "name")
        if len(self._live) >= MAX_TOKENS:
            raise InvalidRequest(f"a cluster can have {MAX_TOKENS} tokens; revoke one first")
        secret = PREFIX + secrets.token_hex(SECRET_BYTES)
        self.hear([AccessToken(_digest(secret), name=name, admin=admin, created=int(time.time()))])
        return secret

    def revoke(self, name: str) -> None:
        """Revokes every token of that name. There may be two, if nodes that were apart each added one."""
        named = [token for token in self._live.values() if token.name == name]
        if not named:
            raise NotFound(f"there is no token {name!r}; `ringlet token list` shows those that exist", "name")
        self.hear(map(revocation, named))

    def hear(self, heard: Iterable[AccessToken]) -> None:
        """Merges another copy, or a part of one, into this one."""
        merged = merge(self.records, heard)
        if merged == self.records:
            return
        self.records = merged
        self._live = {token.digest: token for token in merged if not token.revoked}
        revoked = {token.digest for token in merged if token.revoked}
        for digest, on_revoked in list(self._watchers):
            if digest in revoked:
                on_revoked()
        self._on_change()

    @contextlib.contextmanager
    def watching(self, caller: Caller, on_revoked: Callable[[], None]) -> Iterator[None]:
        """Calls `on_revoked` if the caller's token is revoked during the block."""
        watcher = (caller.id, on_revoked)
        self._watchers.append(watcher)
        try:
            yield
        finally:
            self._watchers.remove(watcher)
