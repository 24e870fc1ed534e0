"""Plays the Hugging Face hub on loopback, and counts what it sends."""

import functools
import hashlib
import json
import mmap
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REPO = "test/tiny"
REVISION = "1234567890" * 4


class Hub(ThreadingHTTPServer):
    """`fault(name, start)` spoils the answer to a range, and `lookup_fault()` that to a look-up.

    Either may give a status, a status and headers, or `trickle`. The first may also give `cut`, `whole`, `long`,
    `zeros`, `flip`, `slow`, or a range of the file to send as zeros.
    """

    daemon_threads = True
    request_queue_size = 64

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = folder
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.sent = []  # (caller's token, file, start, length)
        self.requests = 0
        self.fault = lambda name, start: None
        self.lookup_fault = lambda: None
        self.delay = 0  # seconds before each answer
        self.headers = {}  # of every answer
        self.dripping = set()  # the answers that are trickling out
        self.lists_sizes = True
        self.gives_hashes = True
        self.lists_hashes = False
        self.search_results = None  # without them, a search is refused
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        pass  # a client that hangs up

    def environment(self, cache, token="hf_test"):
        return {"HF_ENDPOINT": self.url, "HF_HOME": str(cache), "HF_HUB_CACHE": str(cache), "HF_TOKEN": token}

    def etag(self, name):
        """As on the hub: SHA-256 for weights, and git's id for any other file."""
        if not self.gives_hashes:
            return '"tag"'
        path = self.folder / name
        return _etag(path, path.stat().st_mtime_ns)

    def weight_bytes(self, token=None):
        return sum(n for t, name, _, n in self.sent if name.endswith(".safetensors") and token in (None, t))


@functools.cache
def _etag(path, written_at):
    data = path.read_bytes()
    if path.suffix in (".safetensors", ".gguf"):
        return f'"{hashlib.sha256(data).hexdigest()}"'
    git_id = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    return f'"{git_id}"'


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", length=None, drip=0, **headers):
        self.send_response(status)
        for name, value in {
            "Content_Length": length or len(body),
            "X_Repo_Commit": REVISION,
            **self.server.headers,
            **headers,
        }.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if drip:
            self.send_slowly(body, drip)
        elif self.command == "GET":
            self.wfile.write(body)

    def send_slowly(self, body, step):
        self.server.dripping.add(self)
        try:
            for start in range(0, min(len(body), 2000 * step), step):
                self.wfile.write(body[start : start + step])
                time.sleep(0.02)
        finally:
            self.server.dripping.remove(self)

    def refuse(self, status, headers=None):
        self.reply(status, X_Error_Code="GatedRepo" if status == 401 else "Other", **headers or {})

    def do_GET(self):
        hub = self.server
        hub.requests += 1
        time.sleep(hub.delay)
        if self.path.partition("?")[0] == "/api/models":
            if hub.search_results is None:
                return self.refuse(403)
            return self.reply(200, json.dumps(hub.search_results).encode())
        if self.path.partition("?")[0] == f"/api/models/{REPO}":
            files = [
                {"rfilename": file.name, "size": file.stat().st_size if hub.lists_sizes else None}
                for file in hub.folder.iterdir()
            ]
            for file in files if hub.lists_hashes else ():
                file["blobId"] = hub.etag(file["rfilename"]).strip('"')
            listing = json.dumps({"id": REPO, "sha": REVISION, "siblings": files}).encode()
            match hub.lookup_fault():
                case int(status):
                    return self.refuse(status)
                case (status, headers):
                    return self.refuse(status, headers)
                case "trickle":
                    return self.reply(200, listing, drip=1)
            return self.reply(200, listing)
        name = self.path.removeprefix(f"/{REPO}/resolve/{REVISION}/")
        if "/" in name or not (hub.folder / name).is_file():
            return self.reply(404, X_Error_Code="RepoNotFound")
        with (hub.folder / name).open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if not (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return self.reply(200, data, ETag=hub.etag(name))
        start, last = map(int, asked.groups())
        body, where = data[start : last + 1], f"bytes {start}-{last}/{len(data)}"
        match hub.fault(name, start):
            case int(status):
                return self.refuse(status)
            case range(start=first, stop=stop):
                body = data[start:first] + bytes(stop - first) + data[stop : last + 1]
            case (status, headers):
                return self.refuse(status, headers)
            case "trickle" | "slow" as pace:
                return self.reply(206, body, drip=1 if pace == "trickle" else 64, Content_Range=where)
            case "whole":
                return self.reply(200, data)
            case "long":
                body += b"more"
            case "zeros":
                body = bytes(len(body))
            case "flip":
                body = body.replace(b"4", b"3", 1)
            case "cut":
                body = body[: len(body) // 2 + 1]
        hub.sent.append(
            (self.headers.get("Authorization", "").removeprefix("Bearer "), name, start, len(body))
        )
        return self.reply(206, body, max(len(body), last + 1 - start), Content_Range=where)

    do_HEAD = do_GET
