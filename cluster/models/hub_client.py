"""Single requests to the hub. Each ends in bounded time, keeps to the rate limit, and fails as a ModelError."""

import contextlib
import os
import re
import time
from collections.abc import Callable, Generator, Iterator
from typing import TypeVar

from huggingface_hub import HfApi, ModelInfo, constants, errors, get_hf_file_metadata, hf_hub_url
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status, httpx

from cluster.models.calls import current_call, within
from cluster.models.names import NoSuchModel
from cluster.models.retries import Transient, next_request_at, rate_limited
from engines.errors import ModelError

T = TypeVar("T")

LOOKUP_SECONDS = 10  # of silence
TRICKLE_SECONDS = 30  # a download must bring TRICKLE_BYTES in this time, and a look-up all of its answer
TRICKLE_BYTES = 128 << 10
SHORT_ANSWERS = 16  # in a row, that are cut off before TRICKLE_BYTES

# The hub client reads its variables as it makes a request, and a bad one fails in any of these ways.
_FAILURES = (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, ImportError, OverflowError)
_VARIABLES = re.compile(
    r"(?i:(all|https?|no)_proxy)|SSL_CERT_(FILE|DIR)|HF_(ENDPOINT|TOKEN|HUB_DOWNLOAD_TIMEOUT)"
)


class _Pace:
    """Gives up on a download that trickles. Silence is left to the socket's timeout."""

    def __init__(self, name: str) -> None:
        self.seconds = max(TRICKLE_SECONDS, constants.HF_HUB_DOWNLOAD_TIMEOUT)
        self._name = name
        self._restart()

    def add(self, count: int) -> None:
        self._bytes += count
        if self._bytes >= TRICKLE_BYTES:
            self._restart()
        elif time.monotonic() > self._deadline:
            raise Transient(
                f"the download of {self._name} is too slow: {self._bytes} bytes came in {self.seconds:.0f} s"
            )

    def _restart(self) -> None:
        self._bytes = 0
        self._deadline = time.monotonic() + self.seconds


class HubClient:
    """Asks about one repository, from any number of threads."""

    def __init__(self, repo: str) -> None:
        self._repo = repo
        self._next_request_at = 0.0

    def model_info(self) -> ModelInfo:
        return self._ask(lambda: HfApi().model_info(self._repo, files_metadata=True, timeout=LOOKUP_SECONDS))

    def size(self, revision: str, name: str) -> int:
        url = hf_hub_url(self._repo, name, revision=revision)
        return self._ask(lambda: get_hf_file_metadata(url, timeout=LOOKUP_SECONDS)).size or 0

    def etag(self, revision: str, name: str) -> str:
        """Returns the file's ETag, which some mirrors send only in answer to HEAD, and some not at all."""

        def head() -> str:
            url = hf_hub_url(self._repo, name, revision=revision)
            try:
                return get_hf_file_metadata(url, timeout=LOOKUP_SECONDS).etag or ""
            except errors.HfHubHTTPError as error:
                if _is_transient(error.response.status_code):
                    raise
                return ""

        return self._ask(head)

    def stream(
        self, revision: str, name: str, size: int, start: int, end: int
    ) -> Generator[bytes, None, None]:
        """Yields a range of a file of that size. An answer that brings some bytes and is cut off is continued."""
        call = current_call()
        pace = _Pace(name)
        short_answers = 0
        while start < end:
            first = start
            try:
                with self._range(revision, name, size, range(start, end), pace.seconds) as response:
                    for chunk in response.iter_bytes():
                        call.check()
                        start += len(chunk)
                        if start > end:
                            raise _too_long(name)
                        if start < end:
                            pace.add(len(chunk))
                        yield chunk
            except _FAILURES as error:
                if start == first:
                    raise self._explain(error, name) from None
            short_answers = short_answers + 1 if start - first < TRICKLE_BYTES else 0
            if start == first or (start < end and short_answers >= SHORT_ANSWERS):
                raise Transient(f"the hub's answers for {name} were empty or cut off")

    @contextlib.contextmanager
    def _range(
        self, revision: str, name: str, size: int, asked: range, seconds: float
    ) -> Iterator[httpx.Response]:
        self._keep_to_limit()
        span = f"{asked.start}-{asked.stop - 1}"
        session = get_session()
        request = session.build_request(
            "GET",
            hf_hub_url(self._repo, name, revision=revision),
            headers={**build_hf_headers(), "Accept-Encoding": "identity", "Range": f"bytes={span}"},
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
        )
        response = within(
            seconds, lambda: session.send(request, stream=True, follow_redirects=True), httpx.Response.close
        )
        with contextlib.closing(response):
            if not response.is_success:
                within(seconds, lambda: hf_raise_for_status(response))  # it reads the body
            self._note_limit(response)
            is_range = (
                response.status_code == 206
                and response.headers.get("Content-Range") == f"bytes {span}/{size}"
            )
            is_whole = response.status_code == 200 and len(asked) == size
            if not (is_range or is_whole):
                raise ModelError(
                    f"the hub did not send the bytes of {name} that were asked for; does it serve ranges?"
                )
            if is_range and int(response.headers.get("Content-Length", 0)) > len(asked):
                raise _too_long(name)
            yield response

    def _ask(self, request: Callable[[], T]) -> T:
        self._keep_to_limit()
        try:
            return within(TRICKLE_SECONDS, request)
        except _FAILURES as error:
            raise self._explain(error, self._repo) from None

    def _keep_to_limit(self) -> None:
        if time.monotonic() < self._next_request_at:
            raise rate_limited(self._repo, self._next_request_at)

    def _note_limit(self, response: httpx.Response) -> float:
        """Returns when the answer allows the next request. The hub may say so in its redirect to a CDN."""
        answers = (*response.history, response)
        until = max(next_request_at(answer.status_code, answer.headers) for answer in answers)
        self._next_request_at = max(self._next_request_at, until)
        return until

    def _explain(self, error: Exception, wanted: str) -> ModelError:
        if isinstance(error, errors.HfHubHTTPError) and _is_transient(error.response.status_code):
            until = self._note_limit(error.response)
            if until:
                return rate_limited(self._repo, until)
            return Transient(f"the hub answered HTTP {error.response.status_code} for {wanted}")
        return _explain(self._repo, error)


def search_hub(words: str, limit: int) -> list[ModelInfo]:
    """Returns the repositories whose names have the words, the most downloaded first."""

    def request() -> list[ModelInfo]:
        found = HfApi().list_models(
            search=words, sort="downloads", limit=limit, expand=["gguf", "safetensors", "pipeline_tag"]
        )
        return list(found)

    try:
        return within(LOOKUP_SECONDS, request)
    except errors.HfHubHTTPError as error:
        raise ModelError(f"the hub answered HTTP {error.response.status_code}") from None
    except (*_FAILURES, LookupError, TypeError, AttributeError) as error:  # a mirror may answer with anything
        raise ModelError(f"the hub gave no list ({type(error).__name__})") from None


def _is_transient(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status != 501)


def _too_long(name: str) -> ModelError:
    return ModelError(f"the hub sent more of {name} than was asked for")


def _explain(repo: str, error: Exception) -> ModelError:
    if isinstance(error, errors.HFValidationError):
        return NoSuchModel(f"{repo!r} is neither a folder nor a name like org/repo")
    if isinstance(error, errors.GatedRepoError):
        return ModelError(f"{repo} is gated: accept its terms on the hub, and set HF_TOKEN on this node")
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
        return NoSuchModel(
            f"the hub has no model {repo} (HTTP {error.response.status_code}); "
            "check the name or, if it is private or gated, set HF_TOKEN on this node"
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return NoSuchModel(f"{repo} is not on this machine, and HF_HUB_OFFLINE is set")
    if isinstance(error, httpx.LocalProtocolError | UnicodeError):  # its own message would quote the token
        return ModelError(
            f"can't download {repo}: HF_TOKEN or HF_ENDPOINT has a character that can't be sent"
        )
    reason = re.sub(r"//[^/\s]*@", "//", str(error)) or type(error).__name__  # without a proxy's password
    message = f"can't download {repo}: {reason}"
    variables = sorted(filter(_VARIABLES.fullmatch, os.environ))
    if variables and not isinstance(error, errors.HfHubHTTPError):
        message += f" (this node has set {', '.join(variables)})"
    return (
        Transient(message) if isinstance(error, httpx.TransportError | TimeoutError) else ModelError(message)
    )
