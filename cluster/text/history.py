"""Rewrites a chat's messages into those that its template can express. What it can express stays as it is."""

import itertools
import json
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from cluster.protocol.request import Call, Message
from cluster.text.formats.harmony import Harmony
from cluster.text.style import REASONING_FIELDS, Style, in_parts
from cluster.text.values import parse_object


def for_template(messages: Sequence[Message], style: Style, instructions: str = "") -> list[dict[str, Any]]:
    """Returns the messages as the template takes them. `instructions` are added to the system message."""
    history = list(_linked(messages, style))
    if instructions:
        first = history.pop(0).content if history and history[0].role == "system" else ""
        history.insert(0, Message("system", _joined(first, instructions)))
    if style.writes_calls and not style.writes_many_calls:
        history = list(_one_call_each(history))
    merged = [_merged(turn) for turn in _turns(history, style)]
    return [_fields(message, style) for message in _opened_by_user(merged, style)]


def _turns(history: Sequence[Message], style: Style) -> list[list[Message]]:
    """Groups the messages, as the template can express them, into runs that must each become one."""
    turns: list[list[Message]] = []
    leading = True
    rewritten = False
    for given in history:
        last = turns[-1][-1] if turns else None
        message = _expressible(given, last, style, leading)
        # Turns that we made of other roles join their neighbours, as do any that the template would refuse.
        joins = rewritten or message.role != given.role or not style.repeated_roles
        joins |= message.role == "system" and not style.late_system
        if joins and last and last.role == message.role != "tool" and not last.calls:
            turns[-1].append(message)
        else:
            if _is_tool_use(last) and message.role == "user" and not style.user_after_result:
                turns.append([Message("assistant")])
            turns.append([message])
        leading = leading and message.role == "system"
        rewritten = message.role != given.role
    return turns


def _is_tool_use(message: Message | None) -> bool:
    return message is not None and (message.role == "tool" or bool(message.calls))


def _opened_by_user(messages: list[Message], style: Style) -> list[Message]:
    """Adds an empty turn of the user's after the system messages, if the template needs one."""
    start = next((n for n, message in enumerate(messages) if message.role != "system"), len(messages))
    greets = start < len(messages) and messages[start].role != "user"
    has_user = any(message.role == "user" for message in messages)
    if (greets and not style.assistant_first) or not (has_user or style.without_user):
        return [*messages[:start], Message("user"), *messages[start:]]
    return messages


def _merged(turn: Sequence[Message]) -> Message:
    content = _joined(*(message.content for message in turn))
    return replace(turn[-1], content=content, reasoning="".join(message.reasoning for message in turn))


def _joined(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


class _Unanswered:
    """One message's calls. A result takes the first that fits it, by id, by name or else by place."""

    def __init__(self, calls: Sequence[Call], given_ids: Sequence[str]) -> None:
        self._calls = dict(enumerate(calls))
        self._places = defaultdict[tuple[str, str], deque[int]](deque)
        for place, call in self._calls.items():
            for key in ((given_ids[place], ""), ("", call.name), ("", "")):
                self._places[key].append(place)

    def take(self, call_id: str, name: str) -> Call | None:
        places = self._places[(call_id, "") if call_id else ("", name)]
        while places:
            call = self._calls.pop(places.popleft(), None)
            if call:
                return call
        return None


def _linked(messages: Sequence[Message], style: Style) -> Iterator[Message]:
    """Gives each call an id, and each result its call's id and name. Dialects leave out one or the other."""
    waiting = _Unanswered((), ())
    numbers = itertools.count()
    call_id = style.format.call_id
    for position, message in enumerate(messages):
        if message.calls:
            calls = []
            for n, call in enumerate(message.calls):
                new_id = call_id(call.id or f"call_{position}_{n}", call.name, next(numbers))
                calls.append(Call(new_id, call.name, call.arguments.strip() or "{}"))
            waiting = _Unanswered(calls, [call.id for call in message.calls])
            message = replace(message, calls=tuple(calls))
        elif message.role == "tool":
            answered = waiting.take(message.call_id, message.name)
            if answered:
                message = replace(message, call_id=answered.id, name=message.name or answered.name)
            else:
                message = replace(
                    message, call_id=call_id(message.call_id or f"call_{position}", message.name, 0)
                )
        yield message


def _one_call_each(messages: Sequence[Message]) -> Iterator[Message]:
    """Splits calls that were made together into a run of turns, each with its result."""
    left = list(reversed(messages))
    while left:
        message = left.pop()
        if len(message.calls) < 2:
            yield message
            continue
        results = []
        by_call = defaultdict[str, list[Message]](list)
        while left and left[-1].role == "tool":
            result = left.pop()
            results.append(result)
            by_call[result.call_id].append(result)
        for n, call in enumerate(message.calls):
            yield replace(Message("assistant") if n else message, calls=(call,))
            yield from by_call.pop(call.id, ())
        yield from (result for result in results if result.call_id in by_call)


def _expressible(message: Message, last: Message | None, style: Style, leading: bool) -> Message:
    if message.role == "system" and not (style.system and (leading or style.late_system)):
        return Message("user", message.content)
    if message.role == "tool" and not (style.writes_results and (style.lone_results or _is_tool_use(last))):
        return Message("user", f"<tool_response>\n{message.content}\n</tool_response>")
    if message.calls and not (style.writes_calls and (style.calls_beside_text or not message.content)):
        return replace(message, content=_joined(message.content, style.format.write(message.calls)), calls=())
    # gpt-oss refuses to have both. Gemma 4 would write the text after the results, and end the turn there.
    has_both = bool(message.reasoning) and isinstance(style.format, Harmony)
    if message.calls and (has_both or not style.text_before_results):
        return replace(message, content="", reasoning=_joined(message.reasoning, message.content))
    return message


def _fields(message: Message, style: Style) -> dict[str, Any]:
    """Writes a message as a dict. Templates ask whether a key is there, so an empty one is left out."""
    calls = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": _arguments(c, style)}}
        for c in message.calls
    ]
    optional = {"name": message.name, "tool_calls": calls, "tool_call_id": message.call_id}
    optional |= dict.fromkeys(REASONING_FIELDS, message.reasoning)
    content = message.content
    if not content and not calls:
        content = {"user": style.empty_question, "assistant": style.empty_answer}.get(message.role, "")
    fields = {"role": message.role, "content": content} | {k: v for k, v in optional.items() if v}
    thought = message.reasoning if style.thinking_parts else ""
    return in_parts(fields, thought) if style.parts or thought else fields


def _arguments(call: Call, style: Style) -> dict[str, Any] | str:
    """Wraps malformed arguments. A client sends them back as it got them, and a refusal would end the chat."""
    value = parse_object(call.arguments)
    if not style.object_arguments:
        return call.arguments if value is not None else json.dumps({"arguments": call.arguments})
    return value if value is not None else {"arguments": call.arguments}
