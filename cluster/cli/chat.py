"""`ringlet chat`"""

import contextlib
import importlib
import json
import re
import sys
from typing import Annotated

import typer
from rich.console import Console

from cluster.cli.client import DEFAULT_URL, Client
from cluster.cli.conversation import Conversation
from cluster.cli.options import TokenFlag, UrlFlag, flag
from cluster.cli.terminal import explain_failure, plain
from cluster.protocol.errors import SetupError

INTERRUPTED = 130  # what a shell reports for Ctrl-C
FENCE = '"""'
HELP = f"""\
/clear        Forget the conversation
/model NAME   Go on with another model; without a name, list them
/system TEXT  Set the system prompt; without a text, drop it
/exit         Leave, as Ctrl-D does
{FENCE}           Begin and end a message of several lines"""


def chat(
    question: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[QUESTION]", help="Ask this and leave. Piped input is added to it.", show_default=False
        ),
    ] = None,
    # RINGLET_MODEL is what `serve` loads, which may be a path or several models.
    model: Annotated[
        str | None,
        typer.Option("--model", metavar="NAME", help="As /v1/models lists it.", show_default="its first"),
    ] = None,
    system: Annotated[str | None, flag("system", "The system prompt.", metavar="TEXT")] = None,
    temperature: Annotated[
        float | None, flag("temperature", "0 always takes the likeliest token.", metavar="T")
    ] = None,
    max_tokens: Annotated[int | None, flag("max-tokens", "The longest answer.", min=1, metavar="N")] = None,
    url: UrlFlag = DEFAULT_URL,
    api_key: TokenFlag = None,
) -> None:
    """Talk to a model. Ctrl-C stops an answer."""
    fields = {"model": model, "temperature": temperature, "max_tokens": max_tokens}
    given = {name: value for name, value in fields.items() if value is not None}
    conversation = Conversation(Client(url, api_key), given, system or "")
    if not question and sys.stdin.isatty():
        _converse(conversation)
        return
    parts = [" ".join(question or ()), "" if sys.stdin.isatty() else _piped()]
    text = "\n\n".join(part for part in parts if part.strip())
    if not text:
        raise SetupError("there is nothing to ask: give a question, or pipe one in")
    if conversation.ask(text).ending == "stopped":
        raise typer.Exit(INTERRUPTED)


def _piped() -> str:
    data = sys.stdin.buffer.read()
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").rstrip("\n")
    except UnicodeError as error:
        raise SetupError(f"the piped input is not UTF-8 text; save it as UTF-8 ({error})") from None


def _converse(conversation: Conversation) -> None:
    with contextlib.suppress(ImportError):  # Windows has none, and its console edits lines by itself
        importlib.import_module("readline")
    console = Console(highlight=False)
    name = _switch_model(conversation, conversation.fields.get("model", ""))
    console.out(f"Chatting with {plain(name)}. /help lists the commands.", style="dim")
    while True:
        try:
            message = _read_message()
            command = re.fullmatch(r"/([a-z?]+)(?:\s+(.*))?", message.strip(), re.DOTALL)
            if command:
                remark = _run_command(conversation, command[1], command[2] or "")
            elif message.strip():
                remark = conversation.ask(message).summary()
            else:
                continue
            console.out(plain(remark, keep="\n"), style="dim")
        except KeyboardInterrupt:
            console.out("\nCtrl-D or /exit leaves.", style="dim")
        except EOFError:
            print()
            return
        except UnicodeDecodeError as error:
            explain_failure(SetupError(f"that line is not {error.encoding}; check LANG and PYTHONIOENCODING"))
        except SetupError as error:  # the conversation is still worth having
            explain_failure(error)


def _read_message() -> str:
    print()
    line = input("> ")
    if not line.startswith(FENCE):
        return line
    text = line.removeprefix(FENCE)
    while not text.rstrip().endswith(FENCE):
        text += "\n" + input(". ")
    return text.rstrip().removesuffix(FENCE).strip("\n")


def _run_command(conversation: Conversation, command: str, argument: str) -> str:
    match command:
        case "clear":
            conversation.turns.clear()
            return "The conversation starts afresh."
        case "model" if argument:
            return f"Chatting with {_switch_model(conversation, argument)}."
        case "model":
            return "\n".join(card["id"] for card in conversation.client.get("/v1/models")["data"])
        case "system":
            conversation.system = argument
            return f"The system prompt is {'set' if argument else 'dropped'}."
        case "exit" | "quit" | "bye":
            raise typer.Exit
        case "help" | "?":
            return HELP
    raise SetupError(f"there is no command /{command}; /help lists them")


def _switch_model(conversation: Conversation, name: str) -> str:
    """Checks the name with the node, so that a wrong one fails at once. An empty name is the default model."""
    if name:
        conversation.client.model_card(name)
        conversation.fields["model"] = name
        return name
    cards = conversation.client.get("/v1/models")["data"]
    if not cards:
        raise SetupError("no model is loaded. Add one with `ringlet load NAME`.")
    return str(cards[0]["id"])
