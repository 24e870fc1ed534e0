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
    status = 400
    code = "invalid_request"


class ContextExceeded(InvalidRequest):
    code = "context_length_exceeded"

    def __init__(self, message: str, param: str | None = None, tokens: int = 0, limit: int = 0) -> None:
        """`tokens` and `limit`, where they are known, are for the dialects whose clients parse them."""
        super().__init__(message, param)
        self.tokens = tokens
        self.limit = limit


class FatalRequest(InvalidRequest):
    """It took a stage down each time that it ran. Clients would send it again after a status of 500 or more."""

    code = "fatal_request"


class Unauthorized(RequestError):
    status = 401
    code = "invalid_api_key"


class Forbidden(RequestError):
    status = 403
    code = "forbidden"


class NotFound(RequestError):
    status = 404
    code = "not_found"


class UnknownModel(NotFound):
    code = "model_not_found"


class WrongMethod(RequestError):
    status = 405
    code = "method_not_allowed"


class TooLarge(RequestError):
    status = 413
    code = "request_too_large"


class Busy(RequestError):
    status = 429
    code = "too_many_requests"


class Unavailable(RequestError):
    status = 503
    code = "model_unavailable"


class Interrupted(Unavailable):
    """A peer can't be reached, or a plan has ended or was refused. The request may go on elsewhere."""

    code = "node_lost"
