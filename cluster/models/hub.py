"""A model's files on the Hugging Face hub, at one revision."""

from collections.abc import Callable, Mapping
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status, httpx

from engines.errors import ModelError

LOOKUP_SECONDS = 10

Choose = Callable[[list[str]], list[str]]  # which of a repository's files make the model


class Transient(ModelError):
    """A failure after which it is worth asking again."""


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
    kind = Transient if isinstance(error, httpx.TransportError) else ModelError
    return kind(f"can't download {repo}: {str(error) or type(error).__name__}")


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
    except (httpx.HTTPError, OSError) as error:
        raise _explain(repo, error) from None


def look_up_cached(repo: str, choose: Choose) -> tuple[str, dict[str, int]] | None:
    """Returns what `look_up` does, but from the hub client's own cache."""
    try:
        root = Path(constants.HF_HUB_CACHE) / repo_folder_name(repo_id=repo, repo_type="model")
        snapshot = root / "snapshots" / (root / "refs/main").read_text().strip()
        paths = {
            path.relative_to(snapshot).as_posix(): path for path in snapshot.rglob("*") if path.is_file()
        }
        return snapshot.name, {name: paths[name].stat().st_size for name in choose(sorted(paths))}
    except (OSError, ValueError):
        return None


def _size(repo: str, revision: str, name: str) -> int:
    """Asks for one file's size, since some mirrors list files without them."""
    url = hf_hub_url(repo, name, revision=revision)
    return get_hf_file_metadata(url, timeout=LOOKUP_SECONDS).size or 0


class HubFiles:
    def __init__(self, repo: str, revision: str, sizes: Mapping[str, int]) -> None:
        self._repo = repo
        self._revision = revision
        self.sizes = sizes

    def cached(self, name: str) -> Path | None:
        """Returns the file's path in the hub client's own cache, if all of it is there."""
        found = try_to_load_from_cache(self._repo, name, revision=self._revision)
        if isinstance(found, str) and Path(found).stat().st_size == self.sizes[name]:
            return Path(found)
        return None

    def read(self, name: str, offset: int, length: int, keep: bool = False) -> bytearray:
        data = bytearray()
        while len(data) < length:
            had = len(data)
            try:
                self._fetch(name, offset + had, offset + length, data)
            except (httpx.HTTPError, OSError) as error:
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
            if response.status_code in (408, 429) or response.status_code >= 500:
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
