"""What every dialect shares: errors, keep-alives, routing, CORS, ids and the log."""

import asyncio
import json
import logging

import aiohttp
import jsonschema
import pytest

from cluster.api import reply
from cluster.api.auth import Auth
from cluster.protocol.errors import Busy, SetupError, Unavailable
from cluster.protocol.events import Routing, Text
from tests.support.dialects import DONE, STREAMED, WHOLE, objects, playing
from topology.state import Adapter, Alias

CHAT = "/v1/chat/completions"
PLAIN = {"prompt": "hi", "sampling_params": {}}
SITE = "https://chat.example"


@pytest.fixture
async def api():
    async with playing(Auth(("secret",), False, ("HTTPS://Chat.Example:443/app",))) as client:
        yield client


def message_of(path, body):
    """Fails unless the error has its dialect's shape."""
    if path.startswith("/api/"):
        assert list(body) == ["error"] and isinstance(body["error"], str)
        return body["error"]
    if path.startswith("/v1/messages"):
        assert body["type"] == "error" and set(body["error"]) == {"type", "message"}
    else:
        assert set(body["error"]) == {"message", "type", "param", "code"}
    return body["error"]["message"]


@pytest.mark.parametrize("path", WHOLE)
async def test_refusals_come_in_the_dialects_own_shape(api, path):
    async def check(status, words, method="POST", suffix="", **options):
        response = await api.request(method, path + suffix, **options)
        assert response.status == status and words in message_of(path, await response.json())
        return response

    await check(400, "not valid JSON", data="{")
    await check(400, "`top_experts`", json=WHOLE[path] | {"top_experts": 0})
    await check(403, "--cors-origin", json=WHOLE[path], headers={"Origin": "https://other.example"})
    await check(404, "no route", suffix="/nothing")
    assert (await check(405, "takes POST", "GET")).headers["Allow"] == "POST"
    api.player.events = [Busy("too many")]
    assert (await check(429, "too many", json=WHOLE[path] | {"stream": True})).headers["Retry-After"] == "1"
    await check(413, "16 MiB", data=b"{", headers={"Content-Length": str(17 << 20)})
    async with playing(Auth(("secret",), True)) as locked:
        response = await locked.post(path, json=WHOLE[path])
        assert response.status == 401 and "ringlet key --api" in message_of(path, await response.json())


@pytest.mark.parametrize("path", STREAMED)
@pytest.mark.parametrize(
    ("error", "words"), [(Unavailable("gone"), "gone"), (KeyError("mine"), "internal error")]
)
async def test_an_error_in_mid_stream_is_the_last_event(api, path, error, words):
    api.player.events = [Text("Hi"), error]
    text = await (await api.post(path, json=STREAMED[path])).text()
    *before, last = objects(text)
    if path == "/v1/responses":
        assert last["type"] == "response.failed" and words in last["response"]["error"]["message"]
        last = before[-1]
    assert '"Hi"' in text and words in message_of(path, last) and "mine" not in text


async def test_plain_text_breaks_off_at_an_error(api):
    api.player.events = [Text("Hi"), Unavailable("gone")]
    response = await api.post("/v1/generate", json=PLAIN | {"stream": True})
    with pytest.raises(aiohttp.ClientPayloadError):
        await response.read()


@pytest.mark.parametrize("path", STREAMED)
async def test_a_long_prompt_keeps_the_stream_alive(api, path, monkeypatch):
    monkeypatch.setattr(reply, "KEEP_ALIVE_SECONDS", 0.001)
    prompt_read = asyncio.Event()
    api.player.events = [prompt_read, Text("Hi"), DONE]
    response = await api.post(path, json=STREAMED[path])
    early = b"".join([await response.content.readline() for _ in range(30)])
    prompt_read.set()
    assert b"Hi" not in early and b'"Hi"' in await response.read()


@pytest.mark.parametrize("path", STREAMED)
async def test_hanging_up_stops_the_work(api, path):
    api.player.events = [Text("Hi"), asyncio.Event()]
    (await api.post(path, json=STREAMED[path])).close()
    assert await asyncio.wait_for(api.player.closed.wait(), 60)


@pytest.mark.parametrize(("path", "body"), [*WHOLE.items(), *STREAMED.items()])
async def test_experts_are_asked_for_and_reported(api, path, body):
    assert "expert" not in await (await api.post(path, json=body)).text()
    api.player.routing = Routing((("code", 0.75), ("math", 0.25)), 0.125)
    response = await api.post(path, json=body | {"experts": ["code", "math"], "top_experts": 2})
    last = [each for each in objects(await response.text()) if each.get("type") != "message_stop"][-1]
    last = last["response"] if last.get("type") == "response.completed" else last
    assert (last["expert"], last["routing_duration"]) == ([["code", 0.75], ["math", 0.25]], 0.125)
    assert last["duration"] > 0
    await api.post(path, json=body | {"model": "played", "adapter_name": "played", "experts": []})
    asked = [(request.model, request.experts, request.top_experts) for request in api.player.requests]
    assert asked == [("", None, 1), ("", ("code", "math"), 2), ("played", (), 1)]


@pytest.mark.parametrize("stream", [False, True])
async def test_plain_text_has_its_routing_in_headers(api, stream):
    api.player.routing = Routing((("código", 1.0),), 0.125)
    response = await api.post("/v1/generate", json=PLAIN | {"stream": stream, "adapter_name": "código"})
    assert await response.text() == "Hi" and api.player.requests[0].model == "código"
    assert json.loads(response.headers["x-expert"]) == [["código", 1.0]]


async def test_adapters_and_aliases_are_listed(api):
    api.catalog.adapter_list.merge([Adapter("code", "played", "", "", "", ())])
    api.catalog.add_aliases([Alias("gpt-4o", "played"), Alias("coder", "code"), Alias("dangling", "absent")])
    cards = (await (await api.get("/v1/models")).json())["data"]
    parents = {"played": None, "code": "played", "gpt-4o": "played", "coder": "code"}
    assert {card["id"]: card["parent"] for card in cards} == parents
    assert await (await api.get("/v1/models/code")).json() == cards[1]
    assert [card["name"] for card in (await (await api.get("/api/tags")).json())["models"]] == list(parents)


async def test_a_preflight_passes_for_configured_origins_only(api):
    asking = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "x-new-sdk, authorization",
    }
    response = await api.options(CHAT, headers=asking | {"Origin": SITE})
    assert response.status == 204 and response.headers["Access-Control-Allow-Origin"] == SITE
    assert response.headers["Access-Control-Allow-Headers"] == "x-new-sdk, authorization"
    for origin in (f"{SITE}.other", "http://chat.example", "null"):
        response = await api.options(CHAT, headers=asking | {"Origin": origin})
        assert response.status == 403 and "Access-Control-Allow-Origin" not in response.headers


@pytest.mark.parametrize(("body", "status"), [(WHOLE[CHAT], 200), (STREAMED[CHAT], 200), ({}, 400)])
async def test_a_configured_page_can_read_every_reply(api, body, status):
    response = await api.post(CHAT, json=body, headers={"Origin": SITE})
    assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (status, SITE)
    assert response.headers["Vary"] == "Origin" and response.headers["x-request-id"].startswith("req_")


async def test_under_a_wildcard_pages_need_the_token():
    async with playing(Auth(("secret",), False, ("*",))) as api:
        for token, status in (("placeholder", 403), ("secret", 200)):
            response = await api.post(CHAT, json=WHOLE[CHAT], headers={"Origin": SITE, "x-api-key": token})
            assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (status, SITE)


@pytest.mark.parametrize("origin", ["localhost:3000", "", "https://*.example", "https://*"])
def test_an_origin_that_could_never_match_is_refused(origin):
    with pytest.raises(SetupError, match="--cors-origin"):
        Auth(("secret",), False, (origin,))


async def test_the_log_has_one_line_a_request_and_no_secrets(api, caplog):
    caplog.set_level(logging.INFO, "cluster")
    headers = {"Authorization": "Bearer private", "x-request-id": "from-a-proxy"}
    good = await api.post("/v1/completions?key=private", json={"prompt": "private"}, headers=headers)
    bad = await api.post(CHAT, json={"messages": [{"role": "private"}]}, headers={"x-request-id": "a b"})
    await api.get("/cluster/status")
    first, second = (record.message.split() for record in caplog.records if record.name.startswith("cluster"))
    assert first[:4] + first[5:] == [
        "from-a-proxy",
        "POST",
        "/v1/completions",
        "200",
        "played",
        "3+2",
        "tokens",
    ]
    assert second[:4] + second[5:] == [bad.headers["x-request-id"], "POST", CHAT, "400", "invalid_request"]
    assert good.headers["x-request-id"] == "from-a-proxy"


async def test_malformed_http_leaves_one_line_and_no_key_in_the_log(api, caplog):
    reader, writer = await asyncio.open_connection(api.host, api.port)
    writer.write(b"GET /health HTTP/1.1\r\nHost: localhost\r\nx-api-key: private\0\r\n\r\n")
    assert b" 400 " in await reader.readline()
    writer.close()
    assert "not valid HTTP" in caplog.text and "private" not in caplog.text


async def test_the_openapi_document_describes_what_the_routes_take(api):
    document = await (await api.get("/openapi.json")).json()
    for path, body in (WHOLE | STREAMED).items():
        schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        validator = jsonschema.Draft202012Validator(schema | {"components": document["components"]})
        assert validator.is_valid(body) and not validator.is_valid(body | {"top_experts": 0})
