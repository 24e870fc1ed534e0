"""The dashboard's routes: the files of cluster/web, and the cluster's events."""

import asyncio
import time
from dataclasses import asdict
from pathlib import Path

from aiohttp import web

from cluster.api.dialect import Route, get
from cluster.api.node.journal import Journal
from cluster.control.snapshot import Snapshot
from cluster.protocol.errors import NotFound
from cluster.tasks import Signal, wait_at_most

FOLDER = Path(__file__).parents[2] / "web"
REST_SECONDS = 0.1  # between two looks at a cluster that keeps changing

# Not from `mimetypes`: Windows' registry may call a script text/plain, and browsers then refuse the module.
TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With no policy that could bless one, the browser refuses to parse any string as markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
HEADERS = {
    "Content-Security-Policy": "; ".join(POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


class Dashboard:
    def __init__(self, snapshot: Snapshot, changed: Signal) -> None:
        self._snapshot = snapshot
        self._changed = changed
        self._journal = Journal()
        # These are served without a token, so a request picks among them and never names a path.
        self._files = {path.name: path for path in FOLDER.iterdir() if path.suffix in TYPES}

    def routes(self) -> list[Route]:
        return [
            get("/", self._file, "The dashboard", "text/html"),
            get("/static/{name}", self._file, "One of the dashboard's files", "*/*"),
            get("/cluster/events", self._events, "What has happened to the cluster lately"),
        ]

    async def run(self) -> None:
        """Records the cluster's events, whether or not a page is open."""
        while True:
            changed = self._changed.next()
            self._journal.observe(self._snapshot(), time.time())
            await asyncio.sleep(REST_SECONDS)
            await wait_at_most(changed, 1)

    async def _file(self, request: web.Request) -> web.Response:
        path = self._files.get(request.match_info.get("name", "index.html"))
        if not path:
            raise NotFound(f"the dashboard has no file {request.match_info['name'][:200]!r}")
        body = await asyncio.to_thread(path.read_bytes)
        return web.Response(body=body, content_type=TYPES[path.suffix], charset="utf-8", headers=HEADERS)

    async def _events(self, request: web.Request) -> web.Response:
        return web.json_response({"events": [asdict(event) for event in self._journal.events]})
