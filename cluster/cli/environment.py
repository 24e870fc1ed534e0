"""Variables that were set for other programs, and that would stop our libraries as they are imported."""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from cluster.protocol.errors import SetupError

# These set up what Ringlet doesn't use, or what all its nodes must do alike.
_UNUSED = (
    "GRPC_POLL_STRATEGY",
    "GRPC_SSL_CIPHER_SUITES",
    "PROMETHEUS_MULTIPROC_DIR",
    "prometheus_multiproc_dir",
    "PYTORCH_JIT",
    "TORCH_LOGS",
    "TORCH_LOGS_OUT",
)
_OF_LIBRARIES = re.compile(
    r"(HF|HUGGINGFACE|TRANSFORMERS|(PY)?TORCH\w*|ATEN|OMP|KMP|MKL|NPY|CUDA|GRPC|PROTOCOL_BUFFERS|SSL|LD)_\w+"
    r"|PYTHON(PATH|WARNINGS)"
)


def _is_count(value: str) -> bool:
    return re.fullmatch(r"0*[1-9][0-9]{0,9}", value) is not None


def _can_be_written(value: str) -> bool:
    path = Path(value)
    if os.path.exists(path):  # noqa: PTH110 (`Path.exists` raises behind a closed folder)
        return os.access(path, os.W_OK) and not path.is_dir()
    return os.access(path.parent, os.W_OK) and path.parent.is_dir()


_CHECKED: dict[str, tuple[Callable[[str], bool], str]] = {
    "HF_HUB_DOWNLOAD_TIMEOUT": (_is_count, "it is not a whole number of seconds"),
    "HF_HUB_ETAG_TIMEOUT": (_is_count, "it is not a whole number of seconds"),
    "PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION": (("upb", "python").__contains__, "it is not upb or python"),
    "SSLKEYLOGFILE": (_can_be_written, "its file can't be written"),
}


def drop_stray_variables() -> None:
    """Removes from the environment, for child processes too, what no command has a use for."""
    for name in _UNUSED:
        os.environ.pop(name, None)
    for name in ("COLUMNS", "LINES", "TERMINAL_WIDTH"):  # a terminal with no size sets 0
        if not _is_count(os.environ.get(name, "")):
            os.environ.pop(name, None)
    for name in ("RINGLET_PORT", "RINGLET_PEER_PORT"):  # Kubernetes sets these for a service of that name
        if os.environ.get(name, "").startswith(("tcp://", "udp://")):
            del os.environ[name]
    for name, (is_usable, fault) in _CHECKED.items():
        value = os.environ.get(name)
        if value is not None and not is_usable(value):
            del os.environ[name]
            if value:
                print(f"ringlet: ignoring {name}, since {fault}", file=sys.stderr)


@contextlib.contextmanager
def importing_libraries() -> Iterator[None]:
    """Turns a library's failure to start into a message, with the variables that could be its cause."""
    suspects = sorted(filter(_OF_LIBRARIES.fullmatch, os.environ))
    try:
        yield
    except Exception as error:
        if not suspects:
            raise
        raise SetupError(
            f"a library failed to start ({type(error).__name__}: {error}). "
            f"These variables are set, and one may be the cause: {', '.join(suspects)}"
        ) from None
