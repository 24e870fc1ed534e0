"""A small client of a node's HTTP API, for the command line. It imports nothing heavy."""

import contextlib
import http.client
import json
import ssl
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Generator, Iterator
from typing import Any, Self

from cluster.config.addresses import HTTP_PORT
from cluster.config.parsers import parse_api_key
from cluster.config.pinning import trusting_only
from cluster.protocol.errors import SetupError

DEFAULT_URL = f"http://127.0.0.1:{HTTP_PORT}"
Json = dict[str, Any]


class NoAnswer(SetupError):
    """No node answers."""

    def __init__(self, message: str, is_refusal: bool = False) -> None:
        super().__init__(message)
        self.is_refusal = is_refusal  # nothing at all listens there


class PinnedUrl(str):
    """The URL of a node of this home, with the certificate to trust there if it serves HTTPS."""

    certificate: str

    def __new__(cls, url: str, certificate: str) -> Self:
        pinned = super().__new__(cls, url)
        pinned.certificate = certificate
        return pinned


class ExpectedUrl(str):
    """The URL at which a home's node would listen, while none of that home serves."""


class Client:
    def __init__(
        self, url: str = DEFAULT_URL, api_key: str | None = None, tls: ssl.SSLContext | None = None
    ) -> None:
        """`tls` says which certificates to trust, in place of the system's or those in SSL_CERT_FILE."""
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["x-api-key"] = parse_api_key(api_key.strip())
        self.point_at(url, tls)

    def point_at(self, url: str, tls: ssl.SSLContext | None = None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        if not self.url.startswith(("http://", "https://")):
            raise SetupError(f"--url {url!r} must begin with http:// or https://")
        self.is_expected = isinstance(url, ExpectedUrl)
        if isinstance(url, PinnedUrl) and url.certificate:
            tls = trusting_only(url.certificate)
        # A node is never behind a proxy.
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
        )

    def get(self, path: str) -> Json:
        with self._call(path, None, timeout=10) as response:
            return dict(json.load(response))

    def post(self, path: str, body: Json) -> Json:
        """Posts the body, and waits for as long as the node works on it."""
        with self._call(path, body, timeout=None) as response:
            return dict(json.load(response))

    def status(self) -> Json:
        status = self.get("/cluster/status")
        if "nodes" not in status:
            raise SetupError(f"{self.url} is not a Ringlet node")
        return status

    def model_card(self, name: str) -> Json:
        return self.get(f"/v1/models/{urllib.parse.quote(name, errors='replace')}")

    def stream(self, path: str, body: Json) -> Generator[Json, None, None]:
        """Yields the chunks of a streamed answer. The last has its usage."""
        streamed = {**body, "stream": True, "stream_options": {"include_usage": True}}
        with self._call(path, streamed, timeout=600) as response:
            for line in response:
                if line.startswith(b"data: [DONE]"):
                    return
                if line.startswith(b"data: "):
                    chunk = json.loads(line[6:])
                    if "error" in chunk:
                        raise SetupError(chunk["error"]["message"])
                    yield chunk
        raise SetupError(f"{self.url} closed the connection in mid-answer")

    def lines(self, path: str, body: Json) -> Iterator[Json]:
        """Yields the objects of a stream in Ollama's dialect."""
        with self._call(path, body, timeout=None) as response:
            for line in map(json.loads, response):
                if "error" in line:
                    raise SetupError(line["error"])
                yield line

    @contextlib.contextmanager
    def _call(
        self, path: str, body: Json | None, timeout: float | None
    ) -> Iterator[http.client.HTTPResponse]:
        try:
            data = None if body is None else json.dumps(body).encode()
            request = urllib.request.Request(self.url + path, data, self._headers)
            with self._opener.open(request, timeout=timeout) as response:
                yield response
        except urllib.error.HTTPError as error:
            try:
                problem = json.load(error)["error"]
                message = problem if isinstance(problem, str) else problem["message"]
            except (ValueError, LookupError, TypeError):
                message = f"{self.url} answered HTTP {error.code}; is it a Ringlet node?"
            raise SetupError(message) from None
        except json.JSONDecodeError:
            raise SetupError(f"{self.url} is not a Ringlet node") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", error)
            if isinstance(reason, ssl.SSLCertVerificationError):
                raise SetupError(
                    f"the certificate of {self.url} is not trusted ({reason.verify_message}). Call the node by a "
                    "name that it is for and, if you signed it yourself, name its file in SSL_CERT_FILE."
                ) from None
            raise NoAnswer(
                f"can't reach a node at {self.url} ({reason}). "
                "Start one with `ringlet serve`, or name one with --url.",
                is_refusal=isinstance(reason, ConnectionRefusedError),
            ) from None
