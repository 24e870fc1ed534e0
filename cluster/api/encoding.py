"""Encodes replies as JSON and as server-sent events."""

import json
import secrets
from collections.abc import Callable

from aiohttp import web
from pydantic_core import to_json

from cluster.api.fields import Json

Template = Callable[..., str]

HOLE = f"hole-{secrets.token_hex(16)}"  # random, so that no caller's text can pass for it
COMMENT = ": working\n\n"

# It writes only ASCII, because some clients split lines at Unicode's separators too.
dumps: Callable[[object], str] = json.JSONEncoder(separators=(",", ":")).encode


def large_json(data: Json) -> web.Response:
    """Encodes a reply with very many numbers. Either encoder holds the GIL, and this one for a tenth as long."""
    return web.Response(body=to_json(data), content_type="application/json", charset="utf-8")


def json_line(data: Json) -> str:
    return f"{dumps(data)}\n"


def sse(data: Json) -> str:
    return f"data: {dumps(data)}\n\n"


def named_sse(kind: str, **fields: object) -> str:
    return f"event: {kind}\n{sse({'type': kind, **fields})}"


def template(encoded: str) -> Template:
    """Returns a function that puts its arguments, as JSON, where the encoded text has the value `HOLE`.

    A stream's chunks differ in a value or two, so the rest is encoded only once.
    """
    parts = encoded.split(dumps(HOLE))
    if len(parts) == 2:
        before, after = parts
        return lambda value: f"{before}{dumps(value)}{after}"
    form = "%s".join(part.replace("%", "%%") for part in parts)
    return lambda *values: form % tuple(map(dumps, values))
