"""A model's files on the Hugging Face hub, at one revision."""

import contextlib
import logging
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status, httpx

from cluster.models import integrity
from cluster.models.links import may_follow
from engines.errors import ModelError

log = logging.getLogger(__name__)

LOOKUP_SECONDS = 10
MOSTLY_ZEROS = 0.95  # a layer that passes its input through has zeros in under half of its weights
CHECK_BLOCKS = 16  # downloaded at a time, to check a whole file

# The hub client reads its variables as it makes a request, and a bad one fails in any of these ways.
_FAILURES = (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, ImportError, OverflowError)
_VARIABLES = re.compile(
    r"(?i:(all|https?|no)_proxy)|SSL_CERT_(FILE|DIR)|HF_(ENDPOINT|TOKEN|HUB_DOWNLOAD_TIMEOUT)"
)

Choose = Callable[[list[str]], list[str]]  # which of a repository's files make the model


class Transient(ModelError):
    """A failure after which it is worth asking again."""


def _is_transient(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status != 501)


def _explain(repo: str, error: Exception) -> ModelError:
    if isinstance(error, errors.GatedRepoError):
        return ModelError(f"{repo} is gated: accept its terms on the hub, and set HF_TOKEN on this node")
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
        return ModelError(
            f"the hub has no model {repo} (HTTP {error.response.status_code}); "
            "check the name or, if it is private or gated, set HF_TOKEN on this node"
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return ModelError(f"{repo} is not on this machine, and HF_HUB_OFFLINE is set")
    if isinstance(error, httpx.LocalProtocolError | UnicodeError):  # its own message would quote the token
        return ModelError(
            f"can't download {repo}: HF_TOKEN or HF_ENDPOINT has a character that can't be sent"
        )
    reason = re.sub(r"//[^/\s]*@", "//", str(error)) or type(error).__name__  # without a proxy's password
    message = f"can't download {repo}: {reason}"
    variables = sorted(filter(_VARIABLES.fullmatch, os.environ))
    if variables and not isinstance(error, errors.HfHubHTTPError):
        message += f" (this node has set {', '.join(variables)})"
    return Transient(message) if isinstance(error, httpx.TransportError) else ModelError(message)


def look_up(repo: str, choose: Choose) -> tuple[str, dict[str, int]]:
    """Returns the repository's current revision, and the chosen files' sizes."""
    try:
        info = HfApi().model_info(repo, files_metadata=True, timeout=LOOKUP_SECONDS)
        if not info.sha:
            raise ModelError(f"the hub at {constants.ENDPOINT} gave no revision for {repo}")
        sizes = {file.rfilename: file.size for file in info.siblings or ()}
        return info.sha, {name: sizes[name] or _size(repo, info.sha, name) for name in choose(sorted(sizes))}
    except errors.HFValidationError:
        raise ModelError(f"{repo!r} is neither a folder nor a name like org/repo") from None
    except _FAILURES as error:
        raise _explain(repo, error) from None


def look_up_cached(repo: str, choose: Choose) -> tuple[str, dict[str, int]] | None:
    """Returns what `look_up` does, but from the hub client's own cache."""
    try:
        root = Path(constants.HF_HUB_CACHE) / repo_folder_name(repo_id=repo, repo_type="model")
        snapshot = root / "snapshots" / (root / "refs/main").read_text().strip()
        paths = {
            path.relative_to(snapshot).as_posix(): path for path in snapshot.rglob("*") if path.is_file()
        }
        names = [name for name in choose(sorted(paths)) if may_follow(snapshot, name)]
        return snapshot.name, {name: paths[name].stat().st_size for name in names}
    except (OSError, ValueError):
        return None


def _size(repo: str, revision: str, name: str) -> int:
    """Asks for one file's size, since some mirrors list files without them."""
    url = hf_hub_url(repo, name, revision=revision)
    return get_hf_file_metadata(url, timeout=LOOKUP_SECONDS).size or 0


@dataclass
class _Tally:
    """The bytes of weights that were downloaded for one part."""

    total: int = 0
    zeros: int = 0  # in answers of nothing else, from a file that was not checked whole


class HubFiles:
    def __init__(self, repo: str, revision: str, sizes: Mapping[str, int]) -> None:
        self._repo = repo
        self._revision = revision
        self.sizes = sizes
        self._hashes: dict[str, str] = {}  # empty if the hub gives none
        self._true_zeros: dict[str, set[int]] = {}  # the blocks of zeros in files that were checked whole
        self._checking = threading.Lock()
        self._this_thread = threading.local()

    def cached(self, name: str) -> Path | None:
        """Returns the file's path in the hub client's own cache, if all of it is there."""
        with contextlib.suppress(OSError, ValueError):  # a cache that can't be read is no cache
            found = try_to_load_from_cache(self._repo, name, revision=self._revision)
            if isinstance(found, str):
                path = Path(found)
                snapshot = path.parents[name.count("/")]
                if path.stat().st_size == self.sizes[name] and may_follow(snapshot, name):
                    return path
        return None

    def read(self, name: str, offset: int, length: int, keep: bool = False) -> bytearray:
        """Downloads a range, and checks it as far as the file's hash and its own values allow."""
        data = self._download(name, offset, length)
        size = self.sizes[name]
        if length == size and self._hash(name):
            if not integrity.has_hash([data], size, self._hash(name)):
                raise integrity.damaged_download(name, "its hash is not the one that the hub gives")
        elif keep:
            if integrity.is_blank(name, offset, data):
                raise integrity.damaged_download(name, "it has zeros in place of its text or header")
        else:
            self._confirm_zeros(name, integrity.zero_blocks(data, offset, size))
        tally = getattr(self._this_thread, "tally", _Tally())
        tally.total += length
        if name not in self._true_zeros and integrity.is_zeros(data):
            tally.zeros += length
        return data

    @contextlib.contextmanager
    def refusing_zeros(self, part: str) -> Iterator[None]:
        """Raises ModelError after the block if this thread got next to nothing but zeros that no hash vouches for."""
        tally = _Tally()
        self._this_thread.tally = tally
        try:
            yield
        finally:
            del self._this_thread.tally
        if tally.zeros > MOSTLY_ZEROS * tally.total:
            raise integrity.damaged_download(self._repo, f"the weights of {part} are zeros")

    def _confirm_zeros(self, name: str, blocks: set[int]) -> None:
        """Raises ModelError unless the file really has those blocks of zeros, as some sound checkpoints do.

        Only the whole file has a hash, so all of it is downloaded once, and none of it stored.
        """
        if not blocks or not self._hash(name):
            return
        size = self.sizes[name]
        step = CHECK_BLOCKS * integrity.block_bytes(size)
        found: set[int] = set()

        def pieces() -> Iterator[bytearray]:
            for offset in range(0, size, step):
                data = self._download(name, offset, min(step, size - offset))
                found.update(integrity.zero_blocks(data, offset, size))
                yield data

        with self._checking:
            if name not in self._true_zeros:
                log.info("Checking all of %s against its hash, since some of its weights are zeros", name)
                if not integrity.has_hash(pieces(), size, self._hash(name)):
                    raise integrity.damaged_download(name, "it has runs of zeros, and its hash is wrong")
                self._true_zeros[name] = found
        if not blocks <= self._true_zeros[name]:
            raise integrity.damaged_download(name, "it came with zeros in place of some weights")

    def _hash(self, name: str) -> str:
        """Asks for the file's hash once. Some mirrors send it only in answer to HEAD."""
        if name not in self._hashes:
            url = hf_hub_url(self._repo, name, revision=self._revision)
            try:
                etag = get_hf_file_metadata(url, timeout=LOOKUP_SECONDS).etag
            except errors.HfHubHTTPError as error:
                if _is_transient(error.response.status_code):
                    raise Transient(
                        f"the hub answered HTTP {error.response.status_code} for {name}"
                    ) from None
                etag = None  # a mirror that doesn't answer HEAD
            except _FAILURES as error:
                raise _explain(self._repo, error) from None
            self._hashes[name] = integrity.hash_in(etag or "")
        return self._hashes[name]

    def _download(self, name: str, offset: int, length: int) -> bytearray:
        data = bytearray()
        while len(data) < length:
            had = len(data)
            try:
                self._fetch(name, offset + had, offset + length, data)
            except _FAILURES as error:
                if len(data) == had:  # an answer that brought some bytes is simply continued
                    raise _explain(self._repo, error) from None
            if len(data) == had:
                raise Transient(f"the hub's answer for {name} was empty")
        return data

    def _fetch(self, name: str, start: int, end: int, data: bytearray) -> None:
        size = self.sizes[name]
        whole = start == 0 and end == size
        headers = {**build_hf_headers(), "Accept-Encoding": "identity", "Range": f"bytes={start}-{end - 1}"}
        url = hf_hub_url(self._repo, name, revision=self._revision)
        with get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
        ) as response:
            if _is_transient(response.status_code):
                raise Transient(f"the hub answered HTTP {response.status_code} for {name}")
            hf_raise_for_status(response)
            ranged = response.headers.get("Content-Range") == f"bytes {start}-{end - 1}/{size}"
            if not (response.status_code == 206 and ranged) and not (response.status_code == 200 and whole):
                raise ModelError(
                    f"the hub did not send the bytes of {name} that were asked for; does it serve ranges?"
                )
            for chunk in response.iter_bytes():
                start += len(chunk)
                if start > end:
                    raise ModelError(f"the hub sent more of {name} than was asked for")
                data += chunk
