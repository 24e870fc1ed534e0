"""What a Modelfile of Ollama's gives a model's requests: a system prompt, opening messages and options."""

import functools
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from cluster.protocol.request import Chat, Message, Options, Prompt, Request
from cluster.protocol.sampling import SamplingFields, declared_fields

P = TypeVar("P", bound=Prompt)

PRESET_FORMAT = 1
MAX_WHOLE = 2**31 - 1

_ROLES = ("system", "user", "assistant")


def preset_of(modelfile: Mapping[str, Any]) -> str:
    """Returns the text for `Model.preset`. It raises ValueError for settings that Ollama can't have written."""
    if not modelfile:
        return ""
    params = modelfile.get("params") or {}
    listed = modelfile.get("messages") or []
    if not (isinstance(params, dict) and _is_list_of(params.get("stop", []), str)):
        raise ValueError("its parameters are not an object with a list of `stop` strings")
    if not _is_list_of(listed, dict):
        raise ValueError("its messages are not a list of objects")
    messages = [[message.get("role"), message.get("content", "")] for message in listed]
    if not all(role in _ROLES and isinstance(content, str) for role, content in messages):
        raise ValueError("one of its messages has no known role, or no text")
    preset = {
        "format": PRESET_FORMAT,
        "system": modelfile.get("system", ""),
        "messages": messages,
        "options": _options(params),
        "stop": [text for text in params.get("stop", []) if text],
    }
    return json.dumps(preset)


def with_preset(request: Request, text: str) -> Request:
    """Fills in what the request leaves out."""
    if not text:
        return request
    preset = _parse(text)
    return replace(
        request,
        prompts=tuple(with_messages(prompt, text) for prompt in request.prompts),
        options=request.options.over(Options(**preset["options"])),
        stop=request.stop or tuple(preset["stop"]),
    )


def system_of(text: str) -> str:
    return str(_parse(text)["system"]) if text else ""


@functools.lru_cache(maxsize=16)
def _parse(text: str) -> dict[str, Any]:
    return dict(json.loads(text))


def with_messages(prompt: P, text: str) -> P | Chat:
    """Puts the preset's system prompt and opening messages into a chat."""
    if not (text and isinstance(prompt, Chat)):
        return prompt
    preset = _parse(text)
    own = prompt.messages
    opening = tuple(Message(role, content) for role, content in preset["messages"])
    if own and own[0].role == "system":
        return replace(prompt, messages=(own[0], *opening, *own[1:]))
    system = (Message("system", preset["system"]),) if preset["system"] else ()
    return replace(prompt, messages=(*system, *opening, *own))


def _options(params: Mapping[str, Any]) -> dict[str, Any]:
    """Takes the sampling parameters, within their limits. The others, such as `num_ctx`, are the cluster's."""
    options = {}
    for name, number, accepts in declared_fields(SamplingFields):
        value = params.get("repeat_penalty" if name == "repetition_penalty" else name)
        if isinstance(value, int | float) and value >= 0:  # below that, Ollama means no seed or no limit
            options[name] = number(min(value, accepts.limits.le or MAX_WHOLE))
    limit = params.get("num_predict")
    if type(limit) is int and limit > 0:
        options["max_tokens"] = limit
    return options


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)
