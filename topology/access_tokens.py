"""The cluster's named tokens, and how two copies of their list become one.

A token is known by its hash, and changes only once: from live to revoked. The merge is therefore a union in which a
revocation wins. It needs no versions and no clock, and no copy, however old, can undo a revocation.
"""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, order=True)
class AccessToken:
    digest: str  # the SHA-256 of the secret, in hex
    revoked: bool = False  # before the other fields, so that a revocation is the greater of two records
    name: str = ""
    admin: bool = False
    created: int = 0  # in seconds since 1970. It is only shown.


@dataclass(frozen=True)
class AccessTokenUsage:
    """What the tokens of one name have asked of one node since it started."""

    name: str
    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0


def revocation(token: AccessToken) -> AccessToken:
    """Returns the record that replaces the token for good. It keeps nothing but the hash."""
    return AccessToken(token.digest, revoked=True)


def merge(own: Iterable[AccessToken], heard: Iterable[AccessToken]) -> tuple[AccessToken, ...]:
    """Returns one record for each hash, in the order of the hashes."""
    greatest = {token.digest: token for token in sorted([*own, *heard])}
    return tuple(greatest.values())
