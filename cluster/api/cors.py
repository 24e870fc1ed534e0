"""Lets the pages of configured sites call the API."""

from aiohttp import web

from cluster.api.auth import Auth
from cluster.protocol.errors import Forbidden


def is_preflight(request: web.Request) -> bool:
    return request.method == "OPTIONS" and all(
        name in request.headers for name in ("Origin", "Access-Control-Request-Method")
    )


def preflight(request: web.Request, auth: Auth) -> web.Response:
    """Answers a preflight, which has no token. Any header passes, since SDKs keep inventing them."""
    origin = request.headers["Origin"]
    if not auth.shares_with(origin):
        raise Forbidden(f"pages of {origin!r} may not call this node; allow them with --cors-origin")
    headers = {"Access-Control-Allow-Methods": "GET, POST, DELETE", "Access-Control-Max-Age": "600"}
    asked = request.headers.get("Access-Control-Request-Headers", "")
    if asked and _is_plain(asked):
        headers["Access-Control-Allow-Headers"] = asked
    if "Access-Control-Request-Private-Network" in request.headers:
        headers["Access-Control-Allow-Private-Network"] = "true"
    return web.Response(status=204, headers=headers)


def share(request: web.Request, response: web.StreamResponse, auth: Auth) -> None:
    """Adds the CORS headers. An error needs them too, or a page can't read its cause."""
    if auth.origins:
        response.headers.add("Vary", "Origin")
    origin = request.headers.get("Origin")
    if origin and _is_plain(origin) and auth.shares_with(origin):
        response.headers["Access-Control-Allow-Origin"] = origin
        response.headers["Access-Control-Expose-Headers"] = "*"


def _is_plain(text: str) -> bool:
    return text.isascii() and text.isprintable()
