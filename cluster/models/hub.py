"""A model's files on the Hugging Face hub, at one revision."""

import time
from collections.abc import Mapping
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status, httpx

from cluster.models.folder import Folder, is_needed, read_range
from cluster.storage import replacing
from engines.errors import ModelError

RETRY_SECONDS = (0.5, 2, 8)
LOOKUP_SECONDS = 20


class _Transient(Exception):
    """Worth asking again."""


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
    return ModelError(f"can't download {repo}: {str(error) or type(error).__name__}")


def look_up(repo: str) -> tuple[str, dict[str, int]]:
    """The repository's current revision and its files' sizes or, without the hub, the cached ones."""
    try:
        info = HfApi().model_info(repo, files_metadata=True, timeout=LOOKUP_SECONDS)
        if not info.sha:
            raise ModelError(f"the hub at {constants.ENDPOINT} gave no revision for {repo}")
        files = [file for file in info.siblings or () if is_needed(file.rfilename)]
        return info.sha, {f.rfilename: f.size or _size(repo, info.sha, f.rfilename) for f in files}
    except errors.HFValidationError:
        raise ModelError(f"{repo!r} is neither a folder nor a name like org/repo") from None
    except (httpx.HTTPError, OSError) as error:
        config = try_to_load_from_cache(repo, "config.json")
        if isinstance(config, str):
            return Path(config).parent.name, dict(Folder(Path(config).parent).sizes)
        raise _explain(repo, error) from None


def _size(repo: str, revision: str, name: str) -> int:
    """Some mirrors list files without their sizes."""
    url = hf_hub_url(repo, name, revision=revision)
    return get_hf_file_metadata(url, timeout=LOOKUP_SECONDS).size or 0


class HubFiles:
    """Reads from the hub client's own cache where it can. Small files are kept in `keep`."""

    def __init__(self, repo: str, revision: str, sizes: Mapping[str, int], keep: Path) -> None:
        self._repo, self._revision, self._keep = repo, revision, keep
        self.sizes = sizes

    def local_path(self, name: str) -> Path | None:
        cached = try_to_load_from_cache(self._repo, name, revision=self._revision)
        paths = [Path(cached)] if isinstance(cached, str) else []
        return next(
            (p for p in (*paths, self._keep / name) if p.is_file() and p.stat().st_size == self.sizes[name]),
            None,
        )

    def read(self, name: str, offset: int, length: int) -> bytearray:
        if path := self.local_path(name):
            return read_range(path, offset, length)
        if name.endswith(".safetensors"):
            return self._download(name, offset, length)
        data = self._download(name, 0, self.sizes[name])
        with replacing(self._keep / name) as file:
            file.write(data)
        return data[offset : offset + length]

    def _download(self, name: str, offset: int, length: int) -> bytearray:
        data, delays = bytearray(), iter(RETRY_SECONDS)
        while len(data) < length:
            had = len(data)
            try:
                self._fetch(name, offset + had, offset + length, data)
            except (_Transient, httpx.TransportError) as error:
                if len(data) == had:  # an attempt that brought some bytes is simply continued
                    if (delay := next(delays, None)) is None:
                        raise _explain(self._repo, error) from None
                    time.sleep(delay)
            except (httpx.HTTPError, OSError) as error:
                raise _explain(self._repo, error) from None
        return data

    def _fetch(self, name: str, start: int, end: int, data: bytearray) -> None:
        size, whole = self.sizes[name], (start, end) == (0, self.sizes[name])
        headers = {**build_hf_headers(), "Accept-Encoding": "identity", "Range": f"bytes={start}-{end - 1}"}
        url = hf_hub_url(self._repo, name, revision=self._revision)
        with get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
        ) as response:
            if response.status_code in (408, 429) or response.status_code >= 500:
                raise _Transient(f"the hub answered HTTP {response.status_code} for {name}")
            hf_raise_for_status(response)
            ranged = response.headers.get("Content-Range") == f"bytes {start}-{end - 1}/{size}"
            if not (response.status_code == 206 and ranged) and not (response.status_code == 200 and whole):
                raise ModelError(
                    f"the hub did not send the bytes of {name} that were asked for; does it serve ranges?"
                )
            for chunk in response.iter_bytes():
                if (start := start + len(chunk)) > end:
                    raise ModelError(f"the hub sent more of {name} than was asked for")
                data += chunk
        if start < end:
            raise _Transient(f"the hub's answer for {name} ended early")
