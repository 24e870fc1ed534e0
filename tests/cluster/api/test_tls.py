"""The files of HTTPS, and the limits on its connections."""

import asyncio
import contextlib
import json

import aiohttp
import pytest
from cryptography import x509

from cluster.api import server
from cluster.cli.banner import banner
from cluster.cli.client import Client
from cluster.config.options import settings_from
from cluster.config.settings import Settings
from cluster.config.tls import load_tls
from cluster.daemon import Started
from cluster.protocol.errors import SetupError
from cluster.protocol.events import Text
from tests.support.certificates import self_signed
from tests.support.dialects import DONE, WHOLE, playing
from tests.support.waiting import until

CHAT = "/v1/chat/completions"
HALF_A_HELLO = b"\x16\x03\x01\x02\x00\x01"


@pytest.fixture
def tls(tmp_path):
    return load_tls(settings_from(self_signed(tmp_path)))


@pytest.fixture
def hurried(monkeypatch):
    monkeypatch.setattr(server, "SWEEPS_A_SECOND", 100)


@contextlib.asynccontextmanager
async def opened(api, data, **options):
    reader, writer = await asyncio.open_connection(api.host, api.port, **options)
    writer.write(data)
    try:
        yield reader
    finally:
        writer.transport.abort()


def test_each_bad_file_is_named_with_its_fault(tmp_path):
    good = self_signed(tmp_path / "good")
    faults = {
        "--tls-cert .* can't be read": {"tls_cert": tmp_path / "missing"},
        "--tls-key .* can't be read": {"tls_key": tmp_path},
        "--tls-cert .* holds no certificate": {"tls_cert": good["tls_key"]},
        "--tls-key .* holds no private key": {"tls_key": good["tls_cert"]},
        "--tls-key .* is not the key of": {"tls_key": self_signed(tmp_path / "other")["tls_key"]},
        "--tls-key .* has a passphrase": self_signed(tmp_path / "locked", passphrase=b"words"),
    }
    for message, files in faults.items():
        with pytest.raises(SetupError, match=message):
            load_tls(settings_from(good | files))


def test_the_banner_calls_the_node_by_its_certificates_name(tmp_path):
    names = [x509.DNSName("*.home.example"), x509.DNSName("Desk.example")]
    tls = load_tls(settings_from(self_signed(tmp_path, names)))
    text = banner(Started("a", "https://127.0.0.1:7464", ("192.0.2.5:7465",), [], None, tls), Settings())
    assert "https://desk.example:7464/v1\n" in text
    assert "ringlet chat\n" in text
    assert "for *.home.example, desk.example, valid until 2120-01-01" in text
    assert "http://" not in text


async def test_the_client_says_what_is_wrong_with_its_scheme_or_its_trust(tls):
    async with playing(tls=tls.context) as api:
        secure = api.url.replace("http:", "https:")
        with pytest.raises(SetupError, match="serves HTTPS"):
            await asyncio.to_thread(Client(api.url).status)
        with pytest.raises(SetupError, match=r"is not trusted.*SSL_CERT_FILE"):
            await asyncio.to_thread(Client(secure).status)
        status = await asyncio.to_thread(Client(secure, tls=tls.pinned_context()).status)
        assert status["self"] == "id"
        await until(lambda: not api.server.http.connections)


@pytest.mark.parametrize("sent", [b"", HALF_A_HELLO])
async def test_a_handshake_that_never_ends_is_closed(tls, hurried, monkeypatch, sent):
    monkeypatch.setattr(server, "SILENT_SECONDS", 0.1)
    async with playing(tls=tls.context) as api, opened(api, sent) as reader:
        assert await asyncio.wait_for(reader.read(), 60) == b""
        assert not api.server.http.connections


async def test_unfinished_handshakes_count_against_the_limit_and_give_way(tls, hurried):
    async with playing(tls=tls.context, connections=3) as api, contextlib.AsyncExitStack() as stack:
        for _ in range(5):
            await stack.enter_async_context(opened(api, HALF_A_HELLO))
        await until(lambda: api.server.http.full)
        session = await stack.enter_async_context(aiohttp.ClientSession())
        async with session.get(f"https://{api.host}:{api.port}/health", ssl=tls.pinned_context()) as response:
            assert response.status == 200
            assert len(api.server.http.connections) <= 3


async def test_a_large_reply_arrives_whole_and_one_that_is_never_read_is_closed(tls, hurried, monkeypatch):
    text = "x" * (12 << 20)
    body = json.dumps(WHOLE[CHAT]).encode()
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    async with playing(tls=tls.context) as api:
        api.player.events = [Text(text), DONE]
        client = Client(f"https://{api.host}:{api.port}", tls=tls.pinned_context())
        reply = await asyncio.to_thread(client.post, CHAT, WHOLE[CHAT])
        assert len(reply["choices"][0]["message"]["content"]) == len(text)
        monkeypatch.setattr(server, "UNREAD_SECONDS", 1)
        async with opened(api, head.encode() + body, ssl=tls.pinned_context()):
            await until(lambda: len(api.player.requests) == 2 and not api.server.http.connections)
        assert len(api.player.requests) == 2
