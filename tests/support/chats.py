"""A small template for each format of tool calls, and replies without a model."""

import json
import random
from types import SimpleNamespace

import numpy
import tokenizers
from llguidance import LLMatcher

from cluster.entry.answer import Answer
from cluster.entry.prompts import prepare
from cluster.models.folder import Folder
from cluster.protocol.events import CallArguments, CallStart, Reasoning, Text
from cluster.protocol.job import Token
from cluster.protocol.request import Chat, Message, Request, Tool
from cluster.text.language import Language
from engines.select import Opened
from tests.support.models import END, write_tokenizer

OFFER = "{% if tools %}<s>tools: {{ tools | tojson }}<eot>{% endif %}"


def turns(calls, before="", ending=""):
    return (
        f"{OFFER}{{% for m in messages %}}{before}<s>{{{{ m.role }}}}: "
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
        f"{{% if m.tool_calls %}}{calls}{{% endif %}}<eot>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<s>assistant>{ending}{{% endif %}}"
    )


def each(call):
    return f"{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}{{% endfor %}}"


HERMES_CALLS = each("<tool_call>{{ f | tojson }}</tool_call>")
NINE = (
    "{% for id in (m.tool_calls or []) | map(attribute='id') | list + [m.tool_call_id or '123456789'] %}"
    "{% if id | length != 9 %}{{ raise_exception('an id has nine characters') }}{% endif %}{% endfor %}"
)
TEMPLATES = {
    "hermes": turns(HERMES_CALLS),
    "xml": turns(
        each(
            "<tool_call><function={{ f.name }}>{% for k, v in f.arguments | items %}"
            "<parameter={{ k }}>{{ v }}</parameter>{% endfor %}</function></tool_call>"
        )
    ),
    "llama": turns(
        "{% if m.tool_calls[1:] %}{{ raise_exception('one call at a time') }}{% endif %}"
        + each('<|end_header_id|>{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}')
    ),
    "mistral": turns("[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}", NINE),
    "mistral-args": turns(each("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"), NINE),
    "granite": "<|start_of_role|>{% if tools %}Start calls with <|tool_call|>{% endif %}" + turns(""),
    "harmony": (
        "<|start|>system<|message|>{{ reasoning_effort }} {{ tools | tojson }}<|end|>"
        "{% for m in messages %}<|start|>{{ m.role }}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
        "{% if m.content and m.thinking %}{{ raise_exception('content or thinking') }}{% endif %}"
        " ({{ m.thinking }}) to=functions.{{ f.name }}<|channel|>commentary<|message|>{{ f.arguments | tojson }}"
        "<|call|>{% else %}<|channel|>final<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    ),
    "generic": (
        "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}<s>{{ m.role }}: {{ m.content | trim }}<eot>"
        "{% endfor %}{% if add_generation_prompt %}<s>assistant>{% endif %}"
    ),
    "opens-think": turns(HERMES_CALLS, ending="<think>\n"),
    "switches-think": turns(
        HERMES_CALLS, ending="{% if enable_thinking is false %}<think></think>{% endif %}"
    ),
}
MARKERS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "<|tool_call|>"),
    *("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
    *(f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "call", "return")),
]

WEATHER = Tool(
    "weather",
    "The weather in a city.",
    {
        "type": "object",
        "properties": {
            "city": {"type": "string", "maxLength": 12},
            "days": {"type": "integer", "minimum": 1, "maximum": 9},
        },
        "required": ["city"],
    },
)
CLOCK = Tool("clock")
POINT = {
    "type": "object",
    "properties": {"x": {"type": "integer", "minimum": -9, "maximum": 9}},
    "required": ["x"],
    "additionalProperties": False,
}
DRAW = Tool(
    "weather_map",
    parameters={
        "type": "object",
        "properties": {
            "at": {"type": "array", "items": {"$ref": "#/$defs/point"}, "maxItems": 2},
            "unit": {"enum": ["c", "cm", 'a "b"']},
            "note": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
            "filled": {"type": "boolean"},
        },
        "required": ["at", "unit"],
        "$defs": {"point": POINT},
    },
)
QUESTION = Message("user", "Rain?")


def language_in(folder, template, special=True, markers=MARKERS):
    """Its tokens are the bytes and, if `special`, the markers."""
    folder.mkdir(exist_ok=True)
    write_tokenizer(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(markers) if special else [])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    return language_of(folder, tokenizer.get_vocab_size())


def language_of(folder, vocab_size=300, replacement=""):
    capabilities = SimpleNamespace(whole_prompt=False, embeds=False)
    engine = SimpleNamespace(vocab_size=vocab_size, capabilities=capabilities)
    return Language.open(folder.name, Opened(engine, Folder(folder)), replacement)


def asking(tools=(WEATHER, CLOCK), schema=None, stop=(), logprobs=None, **chat):
    return Request((Chat((QUESTION,), tools=tools, **chat),), schema=schema, stop=stop, logprobs=logprobs)


def events_of(language, request, reply, finish="stop"):
    """As if the model had written `reply`, a text or tokens."""
    (prompt,) = prepare(request, language, 10**6, True)
    ids = language.tokenizer.encode(reply, False) if isinstance(reply, str) else list(reply)
    if finish == "stop":
        ids.append(END)
    answer = Answer(request, prompt, language.tokenizer)
    events = []
    for n, token in enumerate(ids):
        if not answer.over:
            events += answer.add(
                Token(token, len(prompt.tokens) + n, finish if n == len(ids) - 1 else "", logprob=-1)
            )
    return events + answer.end()


def joined(events):
    """Each run of one kind as one item: text, ("think", text) or (name, arguments)."""
    items = []
    calls = 0
    for event in events:
        if isinstance(event, CallStart):
            assert event.index == calls
            calls += 1
            items.append([CallArguments, event.name, ""])
        elif isinstance(event, Text | Reasoning | CallArguments) and event.text:
            if not items or items[-1][0] is not type(event):
                assert not isinstance(event, CallArguments)
                items.append([type(event), "think", ""])
            items[-1][2] += event.text
    return [text if kind is Text else (name, text) for kind, name, text in items]


def calls_in(events):
    items = [item for item in joined(events) if isinstance(item, tuple) and item[0] != "think"]
    return [(name, json.loads(arguments)) for name, arguments in items]


def matcher_for(language, request):
    (prompt,) = prepare(request, language, 10**6, True)
    return LLMatcher(language.tokenizer.for_grammars, prompt.grammar, log_level=0)


def accepts(language, request, reply):
    matcher = matcher_for(language, request)
    tokens = language.tokenizer.encode(reply, False)
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def walks(language, request, count=8):
    """The events of replies that pick any allowed token. Now and then one tries to end its reasoning."""
    rng = random.Random(0)
    start = matcher_for(language, request)
    tokenizer = language.tokenizer
    ending = tokenizer.encode("<|end|>" if language.style.format.exact else "</think>", False)
    for _ in range(count):
        matcher = start.deep_copy()
        tokens = []
        while True:
            allowed = numpy.flatnonzero(numpy.frombuffer(matcher.compute_logit_bias(), numpy.uint8))
            step = [int(rng.choice(allowed))]
            if step[0] in tokenizer.turn_stop_tokens:
                break
            if rng.random() < 0.3 and matcher.validate_tokens(ending) == len(ending):
                step = ending
            assert matcher.consume_tokens(step), matcher.get_error()
            tokens += step
        assert not matcher.is_error(), matcher.get_error()
        yield events_of(language, request, tokens)


def texts(events):
    return [item for item in joined(events) if isinstance(item, str)]


def chain(links, nesting):
    """Definitions that each hold the next, inside `nesting` arrays."""
    definitions = {f"d{links}": {"type": "integer"}}
    for n in range(links):
        inner = {"$ref": f"#/$defs/d{n + 1}"}
        for _ in range(nesting):
            inner = {"type": "array", "items": inner}
        definitions[f"d{n}"] = inner
    return {"properties": {"x": {"$ref": "#/$defs/d0"}}, "$defs": definitions}
