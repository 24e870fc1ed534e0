"""Anthropic's errors."""

from cluster.api.exchange import CURRENT
from cluster.api.fields import Json
from cluster.protocol.errors import ContextExceeded, RequestError

TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def error_body(error: RequestError) -> Json:
    kind = TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    message = str(error)
    if isinstance(error, ContextExceeded):  # agents compact their history when they read these words
        numbers = f": {error.tokens} tokens > {error.limit - 1} maximum" if error.limit else ""
        message = f"prompt is too long{numbers}. {message}"
    return {"type": "error", "error": {"type": kind, "message": message}, "request_id": CURRENT.get().id}
