"""Failures whose message is for the user. Each API dialect and the command line show them their own way."""


class SetupError(Exception):
    """A command can't go on as it was given."""


class RequestError(Exception):
    """A request gets no answer, or no more of one."""

    status = 500
    code = "internal_error"

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class InvalidRequest(RequestError):
    status, code = 400, "invalid_request"


class ContextExceeded(InvalidRequest):
    code = "context_length_exceeded"

    def __init__(self, message: str, param: str | None = None, tokens: int = 0, limit: int = 0) -> None:
        """The numbers, where they are known, are for the dialects whose clients parse them."""
        super().__init__(message, param)
        self.tokens, self.limit = tokens, limit


class Unauthorized(RequestError):
    status, code = 401, "invalid_api_key"


class Forbidden(RequestError):
    status, code = 403, "forbidden"


class NotFound(RequestError):
    status, code = 404, "not_found"


class UnknownModel(NotFound):
    code = "model_not_found"


class WrongMethod(RequestError):
    status, code = 405, "method_not_allowed"


class TooLarge(RequestError):
    status, code = 413, "request_too_large"


class Busy(RequestError):
    status, code = 429, "too_many_requests"


class Unavailable(RequestError):
    status, code = 503, "model_unavailable"


class Interrupted(Unavailable):
    """A peer can't be reached, or a plan has ended or was refused. It is never the request's fault."""

    code = "node_lost"
