"""What the application does for a guest, in front of an entry that plays given events."""

import asyncio

import aiohttp
import pytest
from aiohttp import web

from cluster.api.auth import Auth
from cluster.api.dialect import get
from cluster.control.access_tokens import MAX_TOKENS, AccessTokens
from cluster.protocol.errors import InvalidRequest
from cluster.protocol.events import Text
from tests.support.dialects import DONE, STREAMED, playing

CHAT = "/v1/chat/completions"


@pytest.fixture
def auth():
    return Auth(("secret",), True)


def guest(auth, name):
    return {"x-api-key": auth.tokens.add(name, admin=False)}


async def test_a_new_route_needs_an_admin(auth):
    async def handler(request):
        return web.json_response({})

    headers = guest(auth, "ann")
    async with playing(auth, routes=[get("/v1/new", handler, "A route of the future")]) as api:
        assert (await api.get("/v1/new", headers=headers)).status == 403
        assert (await api.get("/v1/new", headers={"x-api-key": "secret"})).status == 200
        assert (await api.get("/v1/absent", headers=headers)).status == 404


async def test_head_is_allowed_where_get_is(auth):
    async def handler(request):
        return web.json_response({})

    headers = guest(auth, "ann")
    routes = [get(path, handler, "A route") for path in ("/cluster/models", "/v1/new")]
    async with playing(auth, routes=routes) as api:
        assert (await api.head("/cluster/models", headers=headers)).status == 200
        assert (await api.head("/v1/new", headers=headers)).status == 403


async def test_only_its_own_caller_goes_on_from_a_response(auth):
    ann = guest(auth, "ann")
    async with playing(auth) as api:
        body = {"input": "hi"}
        for _ in range(2):
            response = await api.post("/v1/responses", json=body, headers=ann)
            body["previous_response_id"] = (await response.json())["id"]
        auth.tokens.revoke("ann")
        for other in (guest(auth, "bob"), guest(auth, "ann"), {"x-api-key": "secret"}):
            response = await api.post("/v1/responses", json=body, headers=other)
            assert (await response.json())["error"]["code"] == "previous_response_not_found"


async def test_a_revocation_ends_that_tokens_running_answer_and_no_other(auth):
    going_on = asyncio.Event()
    async with playing(auth) as api:
        api.player.events = [Text("Hi"), going_on, DONE]
        ann = await api.post(CHAT, json=STREAMED[CHAT], headers=guest(auth, "ann"))
        bob = await api.post(CHAT, json=STREAMED[CHAT], headers=guest(auth, "bob"))
        auth.tokens.revoke("ann")
        with pytest.raises(aiohttp.ClientError):
            await ann.read()
        await asyncio.wait_for(api.player.closed.wait(), 60)
        going_on.set()
        assert "[DONE]" in await bob.text()


def test_a_revocation_covers_both_tokens_that_nodes_added_under_one_name_while_apart():
    here = AccessTokens()
    there = AccessTokens()
    secrets = [here.add("ann", admin=False), there.add("ann", admin=True)]
    here.hear(there.records)
    assert [here.caller_of(secret).admin for secret in secrets] == [False, True]
    here.revoke("ann")
    assert [here.caller_of(secret) for secret in secrets] == [None, None]


def test_the_number_of_tokens_is_bounded():
    tokens = AccessTokens()
    for number in range(MAX_TOKENS):
        tokens.add(str(number), admin=False)
    with pytest.raises(InvalidRequest, match="revoke one first"):
        tokens.add("one more", admin=False)
