"""Writing to the terminal. Names and model output come from others, and must stay text."""

import logging
import re
import sys

from cluster.protocol.errors import SetupError
from engines.errors import DeviceError, ModelError

# Control codes, the marks that reorder text, and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: object, keep: str = "") -> str:
    """Returns the text with control codes spelled out, except those in `keep`."""
    return _UNSAFE.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], str(text))


def known_cause(error: BaseException) -> BaseException | None:
    """Returns the error whose message is for the user, or None if this is our own bug."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error if isinstance(error, SetupError | ModelError | DeviceError | OSError) else None


def explain_failure(error: BaseException) -> bool:
    """Prints one message, unless the error is our own bug."""
    cause = known_cause(error)
    if cause and not isinstance(cause, BrokenPipeError):
        print("ringlet:", plain(cause, keep="\n"), file=sys.stderr)
    return cause is not None


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # A traceback is for our own bugs, not for a network that is down.
        if record.levelno <= logging.WARNING:
            record.exc_info = None
        return super().format(record)

    def formatMessage(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        return f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {level}{plain(record.message)}"


def start_logging(*handlers: logging.Handler) -> None:
    for handler in handlers:
        handler.setFormatter(_Formatter())
    logging.basicConfig(level=logging.WARNING, handlers=handlers)
    for package in ("cluster", "engines"):
        logging.getLogger(package).setLevel(logging.INFO)
