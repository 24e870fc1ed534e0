"""`ringlet chat`"""

import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from cluster.cli.client import DEFAULT_URL, Client
from cluster.cli.conversation import Conversation
from cluster.cli.images import dropped_path, image_part
from cluster.cli.options import HomeFlag, TokenFlag, UrlFlag, flag
from cluster.cli.terminal import explain_failure, plain
from cluster.config.home import Home
from cluster.protocol.errors import SetupError

INTERRUPTED = 130  # what a shell reports for Ctrl-C
FENCE = '"""'
HISTORY_FILE = "chat-history-1"  # in prompt_toolkit's format
HELP = f"""\
/clear        Forget the conversation
/image FILE   Add an image to the next message
/model NAME   Go on with another model; without a name, list them
/system TEXT  Set the system prompt; without a text, drop it
/exit         Leave, as Ctrl-D does
{FENCE}           Begin and end a message of several lines. A paste needs none.
Up, Ctrl-R    Recall and search earlier messages"""

QuestionArgument = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[QUESTION]", help="Ask this and leave. Piped input is added to it.", show_default=False
    ),
]
ImageFlag = Annotated[
    list[Path] | None, flag("image", "An image for the first message. Repeatable.", metavar="FILE")
]
SystemFlag = Annotated[str | None, flag("system", "The system prompt.", metavar="TEXT")]
TemperatureFlag = Annotated[
    float | None, flag("temperature", "0 always takes the likeliest token.", metavar="T")
]
MaxTokensFlag = Annotated[int | None, flag("max-tokens", "The longest answer.", min=1, metavar="N")]


def chat(
    question: QuestionArgument = None,
    # RINGLET_MODEL is what `serve` loads, which may be a path or several models.
    model: Annotated[
        str | None,
        typer.Option("--model", metavar="NAME", help="As /v1/models lists it.", show_default="its first"),
    ] = None,
    image: ImageFlag = None,
    system: SystemFlag = None,
    temperature: TemperatureFlag = None,
    max_tokens: MaxTokensFlag = None,
    home: HomeFlag = None,
    url: UrlFlag = DEFAULT_URL,
    api_key: TokenFlag = None,
) -> None:
    """Talk to a model. Ctrl-C stops an answer."""
    conversation = new_conversation(Client(url, api_key), system, temperature, max_tokens, image)
    if model is not None:
        conversation.fields["model"] = model
    talk(conversation, first_message(question), home)


def new_conversation(
    client: Client,
    system: str | None,
    temperature: float | None,
    max_tokens: int | None,
    images: list[Path] | None,
) -> Conversation:
    fields = {"temperature": temperature, "max_tokens": max_tokens}
    given = {name: value for name, value in fields.items() if value is not None}
    return Conversation(client, given, system or "", images=[image_part(path) for path in images or ()])


def first_message(question: list[str] | None) -> str | None:
    """Returns the question with any piped input, or None if the user will type."""
    if not question and sys.stdin.isatty():
        return None
    parts = [" ".join(question or ()), "" if sys.stdin.isatty() else _piped()]
    text = "\n\n".join(part for part in parts if part.strip())
    if not text:
        raise SetupError("there is nothing to ask: give a question, or pipe one in")
    return text


def talk(conversation: Conversation, message: str | None, home: Path | None) -> None:
    """Answers the one message or, without one, those that the user types."""
    if message is None:
        _converse(conversation, _line_editor(Home.at(home).data / HISTORY_FILE))
    elif conversation.ask(message).ending == "stopped":
        raise typer.Exit(INTERRUPTED)


def _piped() -> str:
    data = sys.stdin.buffer.read()
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").rstrip("\n")
    except UnicodeError as error:
        raise SetupError(f"the piped input is not UTF-8 text; save it as UTF-8 ({error})") from None


def _line_editor(history_file: Path) -> Callable[[str], str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.history import FileHistory, History, InMemoryHistory

    history: History = FileHistory(history_file)
    try:
        history_file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        history_file.touch(mode=0o600)
    except OSError:  # a chat doesn't depend on a home that can be written
        history = InMemoryHistory()
    return PromptSession[str](history=history).prompt


def _converse(conversation: Conversation, read_line: Callable[[str], str]) -> None:
    console = Console(highlight=False)
    name = _switch_model(conversation, conversation.fields.get("model", ""))
    console.out(f"Chatting with {plain(name)}. /help lists the commands.", style="dim")
    while True:
        try:
            message = _read_message(read_line)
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
        except UnicodeError:
            explain_failure(
                SetupError(f"that line is not {sys.stdin.encoding}; check LANG and PYTHONIOENCODING")
            )
        except SetupError as error:  # the conversation is still worth having
            explain_failure(error)


def _read_message(read_line: Callable[[str], str]) -> str:
    print()
    line = read_line("> ")
    if not line.startswith(FENCE):
        return line
    text = line.removeprefix(FENCE)
    while not text.rstrip().endswith(FENCE):
        text += "\n" + read_line(". ")
    return text.rstrip().removesuffix(FENCE).strip("\n")


def _run_command(conversation: Conversation, command: str, argument: str) -> str:
    match command:
        case "clear":
            conversation.turns.clear()
            conversation.images.clear()
            return "The conversation starts afresh."
        case "image" if argument:
            conversation.images.append(image_part(dropped_path(argument)))
            return "The image goes with the next message."
        case "image":
            raise SetupError("name a file, as in /image photo.jpg")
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
