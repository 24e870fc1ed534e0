"""Ollama's errors."""

from cluster.api.fields import Json
from cluster.protocol.errors import ContextExceeded, RequestError


def error_body(error: RequestError) -> Json:
    known_words = (
        "the input length exceeds the context length. " if isinstance(error, ContextExceeded) else ""
    )
    return {"error": f"{known_words}{error}"}
