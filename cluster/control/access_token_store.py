"""Keeps the hashes of the named tokens, and their revocations, over a restart."""

import logging
from dataclasses import dataclass
from pathlib import Path

from cluster.config.state_file import StateFile
from cluster.control.access_tokens import AccessTokens
from cluster.protocol.errors import SetupError
from cluster.tasks import Signal
from topology.access_tokens import AccessToken

log = logging.getLogger(__name__)

TOKENS_FORMAT = 1


@dataclass(frozen=True)
class _TokensFile:
    tokens: tuple[AccessToken, ...] = ()


class AccessTokenStore:
    def __init__(self, folder: Path, number: int, fingerprint: str, tokens: AccessTokens) -> None:
        """Puts in `tokens` what the identity of that number has stored, and the revocations of every identity.

        `fingerprint` is that of the cluster key.
        """
        self._file = StateFile(folder / f"tokens/{number}.json", TOKENS_FORMAT, _TokensFile())
        self._file.adopt(fingerprint, _revocations)
        self._tokens = tokens
        tokens.hear(self._file.value.tokens)
        tokens.hear(_revocations_in(folder))
        self.saved = tokens.records

    async def run(self, changed: Signal) -> None:
        """Writes each change to disk."""
        while True:
            next_change = changed.next()
            records = self._tokens.records
            await self._file.save(_TokensFile(records))
            self.saved = records
            await next_change.wait()


def _revocations_in(folder: Path) -> list[AccessToken]:
    """Reads every identity's revocations, since a node may start under one that was off when they were made."""
    revoked: list[AccessToken] = []
    for path in folder.glob("tokens/*.json"):
        try:
            stored = StateFile(path, TOKENS_FORMAT, _TokensFile()).value
        except (SetupError, OSError) as error:
            log.warning("Can't read another node's revoked tokens: %s", error)
        else:
            revoked += _revocations(stored).tokens
    return revoked


def _revocations(stored: _TokensFile) -> _TokensFile:
    """Drops the live tokens under a new key. It may be another cluster's, whose owner never admitted them."""
    return _TokensFile(tuple(token for token in stored.tokens if token.revoked))
