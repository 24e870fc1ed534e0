"""Image files, as parts of a chat's message."""

import base64
import mimetypes
import shlex
from pathlib import Path

from cluster.cli.client import Json
from cluster.config.paths import typed_path
from cluster.protocol.errors import SetupError

MAX_IMAGE_BYTES = 32 << 20

mimetypes.add_type("image/webp", ".webp")  # Python has it only from 3.13


def image_part(path: Path) -> Json:
    """Reads the file into an `image_url` part. The node checks what is in it."""
    media_type = mimetypes.guess_type(path.name)[0] or ""
    if not media_type.startswith("image/"):
        raise SetupError(f"{path} is not named as an image is, with .png, .jpg or the like")
    try:
        with typed_path(path).open("rb") as file:
            data = file.read(MAX_IMAGE_BYTES + 1)
    except OSError as error:
        raise SetupError(f"can't read {path}: {error.strerror}") from None
    if len(data) > MAX_IMAGE_BYTES:
        raise SetupError(f"{path} is over {MAX_IMAGE_BYTES >> 20} MiB")
    url = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def dropped_path(text: str) -> Path:
    """Reads a path as it was typed or, if there is no such file, as a terminal quotes one that is dropped on it."""
    try:
        words = [text] if typed_path(text).exists() else shlex.split(text)
    except (OSError, ValueError):
        words = [text]
    return Path(words[0] if len(words) == 1 else text)
