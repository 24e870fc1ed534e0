"""Ollama's errors."""

from cluster.api.fields import Json
from cluster.protocol.errors import ContextExceeded, RequestError, UnknownModel

# Ollama's clients look for these in a message.
KNOWN_WORDS: dict[type[RequestError], str] = {
    ContextExceeded: "the input length exceeds the context length. ",
    UnknownModel: "model not found: ",
}


def error_body(error: RequestError) -> Json:
    known_words = KNOWN_WORDS.get(type(error), "")
    return {"error": f"{known_words}{error}"}
