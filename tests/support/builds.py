"""Keeps what the tests compile in pytest's cache, for every worker and for later runs."""

import hashlib
import shutil

from filelock import FileLock


def built(config, name, inputs, build):
    """Returns a folder that `build` has filled. It is built again when any of the `inputs`, as bytes, changes."""
    cache = config.cache.mkdir("builds")
    folder = cache / name
    stamp = cache / f"{name}.inputs"
    digest = hashlib.sha256(b"".join(inputs)).hexdigest()
    with FileLock(cache / f"{name}.lock"):
        if not stamp.exists() or stamp.read_text() != digest:
            stamp.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            stamp.write_text(digest)
    return folder
