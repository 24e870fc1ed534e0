"""OpenAI's errors."""

from cluster.api.encoding import sse
from cluster.api.fields import Json
from cluster.protocol.errors import ContextExceeded, RequestError

TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
END = "data: [DONE]\n\n"


def error_body(error: RequestError) -> Json:
    kind = TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    # LangChain looks for the code, but only in the message.
    message = f"{error} ({error.code})" if isinstance(error, ContextExceeded) else str(error)
    return {"error": {"message": message, "type": kind, "param": error.param, "code": error.code}}


def error_event(error: RequestError) -> str:
    return sse(error_body(error)) + END
