"""Requests that cost far more than their senders pay, for the tests and the soak benchmark."""

import contextlib
import http.client
import json
import socket
from urllib.parse import urlsplit

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "hi"}]
EMOJI = "🦙" * 1_000_000


def encoded(body):
    return json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()


def many_biases():
    biases = dict.fromkeys(range(48_000), 0.001)
    return encoded({"prompt": [f"{n}" for n in range(64)], "max_tokens": 1, "logit_bias": biases})


def empty_lists():
    return b'{"prompt":"hi","max_tokens":1,"unknown":[' + b"[]," * (5 << 20) + b"[]]}"


def slow_schema():
    patterns = {f"^key{n}_[a-z]+$": {"type": "integer"} for n in range(1000)}
    schema = {"type": "object", "patternProperties": patterns}
    response_format = {"type": "json_schema", "json_schema": {"name": "slow", "schema": schema}}
    return encoded({"messages": HELLO, "max_tokens": 1, "response_format": response_format})


def emoji_chat():
    return encoded({"messages": [{"role": "user", "content": EMOJI}], "max_tokens": 1})


def connect(url):
    address = urlsplit(url)
    return socket.create_connection((address.hostname, address.port), timeout=120)


def send(url, path, body, length=None):
    """Sends a POST, and returns its socket. With a greater `length`, the upload stalls."""
    client = connect(url)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(body)}\r\n\r\n"
    with contextlib.suppress(ConnectionError):  # it may be refused before it is all sent
        client.sendall(head.encode())
        client.sendall(body)
    return client


def reply_on(client):
    """The status and the text."""
    with client, http.client.HTTPResponse(client) as response:
        response.begin()
        return response.status, response.read().decode()


def stalled_upload(url, sent=15 << 20):
    return send(url, CHAT, b" " * sent, length=sent + 1)
