"""A model's files on the Hugging Face hub, at one revision."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants, try_to_load_from_cache
from huggingface_hub.file_download import repo_folder_name

from cluster.models import integrity
from cluster.models.hub_client import HubClient
from cluster.models.links import may_follow
from cluster.models.ranges import TensorGroups
from cluster.models.retries import retrying
from cluster.models.spools import PartSpools, PeerSpools, SpoolMaker, rechunk
from engines.errors import ModelError
from engines.formats.files import Files

log = logging.getLogger(__name__)

LOOKUP_RETRIES = 2  # a user waits for it, and may simply be offline
MOSTLY_ZEROS = 0.95  # a layer that passes its input through has zeros in under half of its weights

Choose = Callable[[list[str]], list[str]]  # which of a repository's files make the model
Listing = tuple[str, dict[str, int]]  # a revision, and the chosen files' sizes


def look_up(repo: str, choose: Choose, known: Listing | None = None) -> Listing:
    """Returns the repository's current listing.

    If the hub fails, a `known` listing or the hub client's cache stands in at once. Without those it is asked again.
    """
    client = HubClient(repo)
    stand_in = functools.cache(lambda: known or look_up_cached(repo, choose))

    def attempt() -> Listing:
        try:
            return _list(client, repo, choose, known[0] if known else "")
        except ModelError:
            listing = stand_in()
            if listing is None:
                raise
            return listing

    return retrying(attempt, LOOKUP_RETRIES)


def _list(client: HubClient, repo: str, choose: Choose, known_revision: str) -> Listing:
    info = client.model_info()
    if not info.sha:
        raise ModelError(f"the hub at {constants.ENDPOINT} gave no revision for {repo}")
    sizes = {file.rfilename: file.size for file in info.siblings or ()}  # some mirrors give none
    chosen = {name: sizes[name] or client.size(info.sha, name) for name in choose(sorted(sizes))}
    if info.sha == known_revision:  # its converted weights are stored under that revision
        return info.sha, chosen
    hashes = {file.rfilename: file.lfs.sha256 if file.lfs else file.blob_id for file in info.siblings or ()}
    return _cached_revision(repo, {name: hashes[name] for name in chosen}) or info.sha, chosen


def _cached_revision(repo: str, hashes: Mapping[str, str | None]) -> str | None:
    """Returns the revision in the hub client's cache, if it has these very files.

    A commit that changed only a README then costs no download. The cache names a blob by its hash.
    """
    with contextlib.suppress(OSError, ValueError):
        snapshot = _snapshot(repo)
        if hashes and all((snapshot / name).resolve(True).name == hashes[name] for name in hashes):
            return snapshot.name
    return None


def _snapshot(repo: str) -> Path:
    root = Path(constants.HF_HUB_CACHE) / repo_folder_name(repo_id=repo, repo_type="model")
    return root / "snapshots" / (root / "refs/main").read_text().strip()


def look_up_cached(repo: str, choose: Choose) -> Listing | None:
    """Returns what `look_up` does, but from the hub client's own cache."""
    try:
        snapshot = _snapshot(repo)
        paths = {
            path.relative_to(snapshot).as_posix(): path for path in snapshot.rglob("*") if path.is_file()
        }
        names = [name for name in choose(sorted(paths)) if may_follow(snapshot, name)]
        return snapshot.name, {name: paths[name].stat().st_size for name in names}
    except (OSError, ValueError, ModelError):
        return None


@dataclass
class _PartDownload:
    """The weights that one thread downloads for one part."""

    spools: PartSpools
    total: int = 0  # bytes
    zeros: int = 0  # in reads of nothing else, from a file that was not checked whole


class HubFiles:
    def __init__(
        self,
        repo: str,
        revision: str,
        sizes: Mapping[str, int],
        headers: Files | None = None,
        spool_folder: Path | None = None,
    ) -> None:
        """`headers` are the same files, if something stores their headers. Without a folder, spools are in memory."""
        self._repo = repo
        self._revision = revision
        self.sizes = sizes
        self._client = HubClient(repo)
        self._spool_maker = SpoolMaker(TensorGroups(headers or self), self._stream, spool_folder)
        self._peer_spools = PeerSpools(self._spool_maker)
        self._kept: dict[tuple[str, int, int], bytearray] = {}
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
        """Reads with retries, for a caller that has no other source. What is read outside a part is read once."""
        attempt = functools.partial(self.read_once, name, offset, length, keep)
        if not keep and hasattr(self._this_thread, "part"):
            return retrying(attempt)
        if (name, offset, length) not in self._kept:
            self._kept[name, offset, length] = retrying(attempt)
        return self._kept[name, offset, length].copy()

    def read_once(self, name: str, offset: int, length: int, keep: bool) -> bytearray:
        """Downloads a range, and checks it as far as the file's hash and its own values allow."""
        part: _PartDownload | None = getattr(self._this_thread, "part", None)
        data = self._read(name, offset, length, keep, part.spools if part else None)
        if part:
            part.total += length
            if name not in self._true_zeros and integrity.is_zeros(data):
                part.zeros += length
        return data

    def read_for_peer(self, name: str, offset: int, length: int, keep: bool) -> bytearray:
        return self._read(name, offset, length, keep, self._peer_spools)

    @contextlib.contextmanager
    def refusing_zeros(self, part: str) -> Iterator[None]:
        """Raises ModelError after the block if this thread got next to nothing but zeros that no hash vouches for.

        The block is the making of one part, so its reads are served from spools, which end with it.
        """
        download = _PartDownload(PartSpools(self._spool_maker))
        self._this_thread.part = download
        try:
            yield
        finally:
            del self._this_thread.part
            download.spools.close()
        if download.zeros > MOSTLY_ZEROS * download.total:
            raise integrity.damaged_download(self._repo, f"the weights of {part} are zeros")

    def _read(
        self, name: str, offset: int, length: int, keep: bool, spools: PartSpools | PeerSpools | None
    ) -> bytearray:
        data = spools.read(name, offset, length) if spools and not keep else None
        if data is None:
            data = bytearray()
            for chunk in self._stream(name, offset, offset + length):
                data += chunk
        size = self.sizes[name]
        if length == size and self._hash(name):
            if not integrity.has_hash([data], size, self._hash(name)):
                raise integrity.damaged_download(name, "its hash is not the one that the hub gives")
        elif keep:
            if integrity.is_blank(name, offset, data):
                raise integrity.damaged_download(name, "it has zeros in place of its text or header")
        else:
            self._confirm_zeros(name, integrity.zero_blocks(data, offset, size))
        return data

    def _confirm_zeros(self, name: str, blocks: set[int]) -> None:
        """Raises ModelError unless the file really has those blocks of zeros, as some sound checkpoints do.

        Only the whole file has a hash, so all of it is downloaded once, and none of it stored.
        """
        if not blocks or not self._hash(name):
            return
        size = self.sizes[name]
        block = integrity.block_bytes(size)
        found: set[int] = set()

        def pieces() -> Iterator[bytearray]:
            for index, data in enumerate(rechunk(self._stream(name, 0, size), block)):
                found.update(integrity.zero_blocks(data, index * block, size))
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
        if name not in self._hashes:
            self._hashes[name] = integrity.hash_in(self._client.etag(self._revision, name))
        return self._hashes[name]

    def _stream(self, name: str, start: int, end: int) -> Generator[bytes, None, None]:
        return self._client.stream(self._revision, name, self.sizes[name], start, end)
