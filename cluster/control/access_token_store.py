"""Keeps the hashes of the named tokens, and their revocations, over a restart."""

from dataclasses import dataclass
from pathlib import Path

from cluster.config.state_file import StateFile
from cluster.control.access_tokens import AccessTokens
from cluster.tasks import Signal
from topology.access_tokens import AccessToken

TOKENS_FORMAT = 1


@dataclass(frozen=True)
class _TokensFile:
    tokens: tuple[AccessToken, ...] = ()


class AccessTokenStore:
    def __init__(self, folder: Path, number: int, fingerprint: str, tokens: AccessTokens) -> None:
        """Puts in `tokens` what the identity of that number has stored. `fingerprint` is that of the cluster key."""
        self._file = StateFile(folder / f"tokens/{number}.json", TOKENS_FORMAT, _TokensFile())
        self._file.adopt(fingerprint, _revocations)
        self._tokens = tokens
        tokens.hear(self._file.value.tokens)
        self.saved = tokens.records

    async def run(self, changed: Signal) -> None:
        """Writes each change to disk."""
        while True:
            next_change = changed.next()
            records = self._tokens.records
            await self._file.save(_TokensFile(records))
            self.saved = records
            await next_change.wait()


def _revocations(stored: _TokensFile) -> _TokensFile:
    """Drops the live tokens under a new key. It may be another cluster's, whose owner never admitted them."""
    return _TokensFile(tuple(token for token in stored.tokens if token.revoked))
