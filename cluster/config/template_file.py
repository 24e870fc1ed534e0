"""Reads the file that `--chat-template` names: Jinja, or one of transformers' JSON files that holds some."""

import json
import re
from pathlib import Path

from cluster.protocol.errors import SetupError

MAX_TEMPLATE_CHARACTERS = 100_000  # it travels between nodes

# Jinja's tags begin with {{, {% or {#. The key gives JSON away behind a comment or a Markdown fence too.
_JSON_OBJECT = re.compile(r'\A\s*\{\s*"|"chat_template"\s*:')


def read_template(path: Path) -> str:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise SetupError(f"can't read --chat-template {path}: {error.strerror}") from None
    except UnicodeError:
        raise SetupError(f"can't read --chat-template {path}: it is not UTF-8; save it as UTF-8") from None
    if path.suffix.lower() == ".json" or _JSON_OBJECT.search(text):
        text = _template_in_json(path, text)
    if not 0 < len(text.strip()) <= MAX_TEMPLATE_CHARACTERS:
        raise SetupError(f"--chat-template {path} must hold 1 to {MAX_TEMPLATE_CHARACTERS} characters")
    if re.search("[\ud800-\udfff]", text):
        raise SetupError(f"--chat-template {path} has an escape for half of a character")
    return text


def _template_in_json(path: Path, text: str) -> str:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        if re.search(r"\{[{%]", text) and not _JSON_OBJECT.search(text):
            return text  # Jinja under a .json name
        raise SetupError(f"--chat-template {path} is not valid JSON: {error}") from None
    match value:
        case {"chat_template": str(template)} | str(template):
            return template
        case {"chat_template": list(entries)}:
            return _from_named(path, entries)
    raise SetupError(
        f'--chat-template {path} is JSON with no "chat_template" in it; '
        "a newer model keeps its template in chat_template.jinja"
    )


def _from_named(path: Path, entries: list[object]) -> str:
    """Makes one template that, like transformers, takes `tool_use` for a chat with tools and else `default`."""
    named = {}
    for entry in entries:
        match entry:
            case {"name": str(name), "template": str(template)}:
                named[name] = template
    if "default" not in named:
        raise SetupError(f'--chat-template {path} has no template that is named "default"')
    if "tool_use" not in named:
        return named["default"]
    # Jinja drops the last newline of a template, and the first after a tag. A plus keeps the spaces before one.
    with_tools = named["tool_use"].removesuffix("\n")
    without = named["default"].removesuffix("\n")
    return "{% if tools %}\n" + with_tools + "{%+ else %}\n" + without + "{%+ endif %}"
