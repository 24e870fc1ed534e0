"""A model's chat template, rendered in Jinja's sandbox as transformers would render it."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from types import GeneratorType
from typing import Any, NoReturn, Protocol

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from cluster.protocol.errors import InvalidRequest
from engines.formats.files import Files, read_file, read_json

SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it is only its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own declaration)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


class _Messages(list[Mapping[str, Any]]):
    """The chat, which a template may not change."""


class _Environment(ImmutableSandboxedEnvironment):
    """Lets a template keep a list of its own, as those written for llama.cpp and put into GGUF files do."""

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return (type(obj) is list and attr in ("append", "pop")) or super().is_safe_attribute(
            obj, attr, value
        )


def _to_json(value: Any, **options: Any) -> str:
    """Jinja's own `tojson` escapes HTML and sorts keys, which no model was trained on."""
    value = list(value) if isinstance(value, GeneratorType) else value  # what the filter `map` gives
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _environment() -> _Environment:
    environment = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form)
    )
    return environment


def special_tokens(files: Files) -> dict[str, str]:
    settings = read_json(files, "special_tokens_map.json") | read_json(files, "tokenizer_config.json")
    tokens = {name: settings.get(name) for name in SPECIAL_TOKENS}
    texts = {
        name: token.get("content") if isinstance(token, dict) else token for name, token in tokens.items()
    }
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _sources(files: Files) -> dict[str, str]:
    """Returns a model's templates by name. Some models have `tool_use` beside `default`."""
    if files.sizes.get("chat_template.jinja"):
        return {"default": read_file(files, "chat_template.jinja").decode("utf-8-sig", "replace")}
    for name in ("tokenizer_config.json", "chat_template.json"):
        match read_json(files, name).get("chat_template"):
            case str(source):
                return {"default": source}
            case list(named):
                return {str(e.get("name")): str(e.get("template")) for e in named if isinstance(e, dict)}
    return {}


@functools.lru_cache(16)
def _compile(source: str) -> Template | str:
    """Returns the template, or why there is none."""
    if not source:
        return "this model has no chat template"
    try:
        return _environment().from_string(source)
    except (TemplateError, RecursionError, SyntaxError) as error:  # the last two from too deep a nesting
        if re.search(r"\{\{-?\s*(if |range )?\.[A-Z]", source):
            return "the chat template is in Go's language, as Ollama's are, and not in Jinja"
        return f"the chat template is broken ({error})"


class Renderer(Protocol):
    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str: ...


class ChatTemplate:
    """It is compiled only where it is rendered, because Jinja evaluates constants as it compiles."""

    def __init__(self, files: Files, replacement: str = "") -> None:
        self._tokens = special_tokens(files)
        sources = {"default": replacement} if replacement else _sources(files)
        self.source = sources.get("default", "")
        self._source_with_tools = sources.get("tool_use", self.source)

    def syntax_fault(self) -> str:
        """Says why the template doesn't compile, or returns ""."""
        template = _compile(self.source)
        return template if isinstance(template, str) else ""

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        template = _compile(self._source_with_tools if variables.get("tools") else self.source)
        if isinstance(template, str):
            raise InvalidRequest(
                f"{template}; use /v1/completions, or serve it with --chat-template", "messages"
            )
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return template.render({**self._tokens, **defaults, **variables, "messages": _Messages(messages)})
        except MemoryError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise InvalidRequest(
                f"the model's chat template refused `messages`: {error}", "messages"
            ) from None
