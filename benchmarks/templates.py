"""Tries a folder of chat templates: does Ringlet read what each model was trained to write?

    python -m benchmarks.templates FOLDER

No model runs. Each template renders an answer, two tool calls and a thought as the assistant's last turn, and
that text is fed back as the reply to Ringlet's own prompt. So the syntax is the template's, and not ours.
"""

import argparse
import json
import logging
import re
import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tokenizers

from cluster.entry.prompts import prepare
from cluster.protocol.errors import InvalidRequest
from cluster.protocol.events import CallArguments, CallStart, Event, Reasoning, Text
from cluster.protocol.request import Call, Chat, Message, Request, Tool
from cluster.text.formats import GENERIC
from cluster.text.history import for_template
from cluster.text.language import Language
from cluster.text.prompt import Opening, render
from tests.support.chats import events_of, language_of
from tests.support.models import write_tokenizer

QUESTION = Message("user", "Will it rain?")
ANSWER = "Take an umbrella."
THOUGHT = "The sky looks grey."
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Its name."},
        "days": {"type": "integer", "description": "How many."},
        "hours": {"type": "array", "items": {"type": "integer"}, "description": "Which."},
        "metric": {"type": "boolean", "description": "The units."},
    },
    "required": ["city"],
}
TOOL = Tool("forecast", "The weather.", PARAMETERS)
ARGUMENTS: list[dict[str, Any]] = [
    {"city": "Tromsø", "days": 2, "hours": [6, 18], "metric": True},
    {"city": "12"},
]
CALLS = tuple(
    Call(f"abcdefgh{n}", TOOL.name, json.dumps(a, ensure_ascii=False)) for n, a in enumerate(ARGUMENTS)
)
SPECIAL = re.compile(r"<[|\uff5c][^<>\s]+>|<[^<>\s]+\|>|\[/?[A-Z_]{4,}\]|</?seed:\w+>|\[e~\[")
THINK_TAG = re.compile(r"</([\w:]*think)>")


class Mismatch(Exception):
    """A prompt lacks something, or a reply was misread."""


@dataclass(frozen=True)
class Result:
    chat: str
    tools: str
    thought: str
    warned: bool

    @property
    def passed(self) -> bool:
        return not self.warned and not any(
            cell.startswith("FAILS") for cell in (self.chat, self.tools, self.thought)
        )


class _Warnings(logging.Handler):
    count = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.count += 1


def _open(source: str) -> tuple[Language, bool]:
    """Gives the template a vocabulary of bytes, with its markers as special tokens. Says whether it warned."""
    log = logging.getLogger("cluster.text")
    warnings = _Warnings()
    log.addHandler(warnings)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_tokenizer(folder)
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        markers = {marker for marker in SPECIAL.findall(source) if "DSML" not in marker}
        tokenizer.add_special_tokens([*sorted(markers), "\uff5cDSML\uff5c"])
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "chat_template.jinja").write_text(source, "utf-8")
        language = language_of(folder, tokenizer.get_vocab_size())
    log.removeHandler(warnings)
    return language, warnings.count > 0


def _prompt(language: Language, chat: Chat) -> str:
    return render(chat, language.template, language.style)[0]


def _own_reply(language: Language, chat: Chat, said: Message) -> str:
    """Returns what the template writes for the message, beyond the prompt that asks for it."""
    # Nothing is written in the template's place, whatever Ringlet made of it.
    style = replace(language.style, writes_calls=True, writes_many_calls=True, calls_beside_text=True)
    tools = [{"type": "function", "function": vars(tool)} for tool in chat.tools]
    variables: dict[str, Any] = {"add_generation_prompt": False, "enable_thinking": True, "thinking": True}
    if tools or style.needs_tools:
        variables["tools"] = tools
    messages = for_template([QUESTION, said], style)
    whole = language.template.render(messages, variables)
    if said.calls and "Troms" not in whole and not style.offers_tools and style.format != GENERIC:
        messages[-1]["content"] = None  # DeepSeek R1's template tells calls from answers by this
        whole = language.template.render(messages, variables)
    written = whole.rpartition(QUESTION.content)[2]
    asked = _prompt(language, chat).rpartition(QUESTION.content)[2]
    shared = asked
    while not written.startswith(shared):
        shared = shared[:-1]
    return written[len(re.sub(r"<[^<>\s]*$", "", shared) if shared != asked else shared) :]


def _read(language: Language, chat: Chat, reply: str) -> list[Event]:
    """Feeds the reply up to its first stop token. If the prompt opens a thought, the reply must close it."""
    request = Request((chat,))
    (prompt,) = prepare(request, language, 10**6, True)
    closer = language.style.think_tags[1]
    if prompt.turn and prompt.turn.opening is Opening.THINKING and closer not in reply:
        reply = closer + reply
    tokens = language.tokenizer.encode(reply, False)
    end = next((at for at, token in enumerate(tokens) if token in prompt.stop_tokens), len(tokens))
    events: list[Event] = events_of(language, request, tokens[:end])
    return events


def _all(events: list[Event], kind: type[Text] | type[Reasoning]) -> str:
    return "".join(event.text for event in events if isinstance(event, kind)).strip()


def _expect(found: object, expected: object) -> None:
    if found != expected:
        raise Mismatch(f"read {found!r}")


def _expect_in(prompt: str, *texts: str) -> None:
    for text in texts:
        if text not in prompt:
            raise Mismatch(f"the prompt lacks {text!r}")


def check_chat(language: Language) -> str:
    said = Message("assistant", ANSWER)
    history = Chat((Message("system", "Be brief."), QUESTION, said, Message("user", "Sure?")))
    _expect_in(_prompt(language, history), "Be brief.", QUESTION.content, ANSWER, "Sure?")
    chat = Chat((QUESTION,), thinking=True)
    _expect(_all(_read(language, chat, _own_reply(language, chat, said)), Text), ANSWER)
    return "ok"


def check_tools(language: Language) -> str:
    style = language.style
    chat = Chat((QUESTION,), tools=(TOOL,), thinking=True)
    results = [Message("tool", f"result {n}", call_id=call.id) for n, call in enumerate(CALLS)]
    history = replace(chat, messages=(QUESTION, Message("assistant", calls=CALLS), *results))
    _expect_in(_prompt(language, history), TOOL.description, "Troms", "result 0", "result 1")
    if style.unknown_tools:
        raise Mismatch("an unknown format")
    calls = CALLS if style.writes_many_calls else CALLS[:1]
    reply = _own_reply(language, chat, Message("assistant", calls=calls))
    label = style.format.name.partition(":")[0]
    if "Troms" not in reply:
        reply = style.format.write(calls)
        label = f"{label}, unshown" if style.offers_tools else "none"
    events = _read(language, chat, reply)
    names = [event.name for event in events if isinstance(event, CallStart)]
    parts = [event for event in events if isinstance(event, CallArguments)]
    found = [(name, "".join(part.text for part in parts if part.index == n)) for n, name in enumerate(names)]
    _expect(
        [(name, json.loads(text)) for name, text in found], [(TOOL.name, a) for a in ARGUMENTS[: len(calls)]]
    )
    _expect(_all(events, Text), "")
    return label


def check_thought(language: Language) -> str:
    for tools, said in (((), Message("assistant", ANSWER)), ((TOOL,), Message("assistant", calls=CALLS[:1]))):
        chat = Chat((QUESTION,), tools=tools, thinking=True)
        reply = _own_reply(language, chat, replace(said, reasoning=THOUGHT))
        if THOUGHT in reply:
            label = "ok"
            break
    else:  # it drops earlier thoughts, but may name the tag that ends one
        tag = THINK_TAG.search(language.template.source)
        if not tag:
            return "unshown" if language.style.thinks else "none"
        chat = Chat((QUESTION,), thinking=True)
        opener = "" if _prompt(language, chat).rstrip().endswith(f"<{tag[1]}>") else f"<{tag[1]}>"
        reply = f"{opener}{THOUGHT}{tag[0]}{ANSWER}"
        label = "ok, by its tags"
    events = _read(language, chat, reply)
    if THOUGHT in _all(events, Text):
        raise Mismatch("it leaks")
    _expect(_all(events, Reasoning), THOUGHT)
    return label


def check(source: str) -> Result:
    language, warned = _open(source)
    cells = []
    for step in (check_chat, check_tools, check_thought):
        try:
            cells.append(step(language))
        except (Mismatch, InvalidRequest, ValueError) as error:
            cells.append(f"FAILS: {str(error)[-70:]}")
    return Result(chat=cells[0], tools=cells[1], thought=cells[2], warned=warned)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="with a .jinja file for each template")
    paths = sorted(parser.parse_args().folder.glob("*.jinja"))
    if not paths:
        parser.error("the folder has no .jinja file")
    print("| Template | Chat | Tools | Thought | Warns |\n| --- | --- | --- | --- | --- |")
    counts = Counter[str]()
    for path in paths:
        result = check(path.read_text("utf-8-sig"))
        print(
            f"| {path.stem} | {result.chat} | {result.tools} | {result.thought} | {'yes' if result.warned else ''} |"
        )
        counts["pass" if result.passed else "warn" if result.warned else "silent"] += 1
        if "leaks" in result.thought and not result.warned:
            counts["leak"] += 1
    print(
        f"\n{counts['pass']} of {len(paths)} pass ({counts['pass'] / len(paths):.0%}), {counts['warn']} warn at load, "
        f"and {counts['silent']} fail with no warning. {counts['leak']} leak a thought with no warning.\n"
        '"none": the template has no syntax of its own. "unshown": it never writes the model\'s, which is not checked.'
    )
    raise SystemExit(1 if counts["silent"] else 0)


if __name__ == "__main__":
    main()
