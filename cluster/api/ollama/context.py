"""The `context` of `/api/generate`, which a client sends back to go on with a conversation.

Ollama fills it with tokens. Here it holds the messages, so that the chat template can render them as one chat, and
the oldest can be dropped. It is a number that names the format, and then their JSON, three bytes to a number.
"""

import json
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter, ValidationError

from cluster.api.fields import MAX_MESSAGES, Many
from cluster.protocol.errors import InvalidRequest
from cluster.protocol.request import Message

FORMAT_1 = 0x52_4C_00_01  # beyond any vocabulary, and within a signed 32-bit integer
WIDTH = 3

Context = Many[Annotated[int, Field(ge=0, lt=2**31)]]

_Turn = tuple[Literal["system", "user", "assistant"], str]
_TURNS = TypeAdapter[list[_Turn]](Annotated[Many[_Turn], Field(max_length=MAX_MESSAGES)])


def encode_context(messages: Sequence[Message]) -> list[int]:
    turns = [(message.role, message.content) for message in messages]
    data = json.dumps(turns, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
    data += b" " * (-len(data) % WIDTH)
    return [FORMAT_1, *(int.from_bytes(data[at : at + WIDTH]) for at in range(0, len(data), WIDTH))]


def decode_context(context: Sequence[int]) -> list[Message]:
    if not context:
        return []
    try:
        if context[0] == FORMAT_1:
            data = b"".join(number.to_bytes(WIDTH) for number in context[1:])
            return [Message(role, content) for role, content in _TURNS.validate_json(data)]
    except (OverflowError, ValidationError):
        pass
    raise InvalidRequest(
        "`context` is not one that Ringlet returned. Send a reply's `context` whole, or leave it out.",
        "context",
    )
