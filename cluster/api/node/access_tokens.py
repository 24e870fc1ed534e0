"""The routes that add, list and revoke named tokens, and the metrics of their usage."""

import asyncio
import unicodedata
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Annotated

from aiohttp import web
from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector
from pydantic import ConfigDict, Field

from cluster.api.dialect import Route, get, post
from cluster.api.fields import Fields, Json
from cluster.control.access_token_store import AccessTokenStore
from cluster.control.access_tokens import AccessTokens
from cluster.peers.roster import Roster
from cluster.protocol.errors import InvalidRequest
from topology.access_tokens import AccessToken, AccessTokenUsage, merge

TOKENS_PROTOCOL = 2  # the first whose nodes know named tokens
SPREAD_SECONDS = 5  # for every node to hear of a change. One that takes longer catches up by itself.
SPREAD_POLL_SECONDS = 0.05

COUNTS = {  # by the field of `AccessTokenUsage`
    "requests": "Requests with a body that were sent with a named token",
    "prompt_tokens": "Tokens of their prompts",
    "completion_tokens": "Tokens of their answers",
}


class TokenName(Fields):
    model_config = ConfigDict(extra="forbid")

    name: Annotated[str, Field(min_length=1, max_length=64)]


class TokenAdd(TokenName):
    admin: bool = False


class AccessTokenRoutes(Collector):
    def __init__(
        self, tokens: AccessTokens, store: AccessTokenStore, roster: Roster, registry: CollectorRegistry
    ) -> None:
        self._tokens = tokens
        self._store = store
        self._roster = roster
        registry.register(self)

    def routes(self) -> list[Route]:
        return [
            get("/cluster/tokens", self._list, "List the named tokens, with their usage"),
            post("/cluster/tokens/add", TokenAdd, self._add, "Make a named token, and give its secret once"),
            post("/cluster/tokens/revoke", TokenName, self._revoke, "Revoke a named token on every node"),
        ]

    def collect(self) -> Iterator[Metric]:
        for count, text in COUNTS.items():
            family = CounterMetricFamily(f"ringlet_caller_{count}_total", text, labels=["token"])
            for usage in self._tokens.usage():
                family.add_metric([usage.name], getattr(usage, count))
            yield family

    async def _list(self, request: web.Request) -> web.Response:
        usages = list(self._tokens.usage())
        for peer in self._roster.peers():
            usages += peer.access_token_usage
        return web.json_response({"tokens": [_summary(token, usages) for token in self._tokens.live()]})

    async def _add(self, request: web.Request, body: TokenAdd) -> web.Response:
        name = _checked(body.name)
        secret = self._tokens.add(name, body.admin)
        reply = {"name": name, "admin": body.admin, "token": secret, "warnings": await self._spread()}
        return web.json_response(reply, headers={"Cache-Control": "no-store"})

    async def _revoke(self, request: web.Request, body: TokenName) -> web.Response:
        name = _checked(body.name)
        self._tokens.revoke(name)
        return web.json_response({"name": name, "warnings": await self._spread()})

    async def _spread(self) -> list[str]:
        """Waits, for a while, until the list is on this node's disk and on every peer. Says where it is not."""
        records = self._tokens.records

        def lacks(copy: tuple[AccessToken, ...]) -> bool:
            return merge(copy, records) != copy

        def behind() -> list[str]:
            able = [peer for peer in self._roster.peers() if peer.protocol >= TOKENS_PROTOCOL]
            return [peer.name for peer in able if lacks(peer.access_tokens)]

        for _ in range(round(SPREAD_SECONDS / SPREAD_POLL_SECONDS)):
            if not behind() and not lacks(self._store.saved):
                break
            await asyncio.sleep(SPREAD_POLL_SECONDS)
        warnings = [
            f"Node {name} has not heard of this. It will when it next reaches a node that has."
            for name in behind() + [node.name for node in self._roster.lost()]
        ]
        for peer in self._roster.peers():
            if peer.protocol < TOKENS_PROTOCOL:
                warnings.append(f"Node {peer.name} runs an older Ringlet, which knows no named tokens.")
        if lacks(self._store.saved):
            warnings.append(f"Node {self._roster.name} could not store this yet; see its log.")
        return warnings


def _checked(name: str) -> str:
    """Returns the name with its accents composed, so that it is the same from every keyboard."""
    if not name.isprintable() or name != name.strip():
        raise InvalidRequest("a token's name must be printable, and without spaces at its ends", "name")
    return unicodedata.normalize("NFC", name)


def _summary(token: AccessToken, usages: Sequence[AccessTokenUsage]) -> Json:
    own = [usage for usage in usages if usage.name == token.name]
    return {
        "name": token.name,
        "admin": token.admin,
        "created": datetime.fromtimestamp(token.created, UTC).isoformat(),
        **{count: sum(getattr(usage, count) for usage in own) for count in COUNTS},
    }
