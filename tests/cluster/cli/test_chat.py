"""The commands that stay open in a terminal: `chat` and `status --watch`."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from cluster import __version__
from cluster.cli.conversation import Conversation
from cluster.cli.examples import EXAMPLES
from cluster.cli.main import app
from tests.support.cluster import Cluster, ringlet
from tests.support.models import END_OF_TURN, scripted_llama
from tests.support.terminal import Terminal

REPLY = "[red]\x1bc!"  # rich's markup, and the sequence that resets a terminal
SHOWN = r"[red]\x1bc!"


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    brief = scripted_llama(folder / "brief", [*f">{REPLY}".encode(), END_OF_TURN])
    endless = scripted_llama(folder / "endless", b">on>", max_position_embeddings=65536)
    with Cluster(folder) as cluster:
        yield cluster.start("a", "--model", brief, "--model", endless, "--memory", "2G")


def piped(node, data, *arguments):
    command = [Path(sys.executable).with_name("ringlet"), "chat", "--url", node.url, *arguments]
    return subprocess.run(command, input=data, capture_output=True, timeout=120)


def test_a_pipe_gets_the_answer_alone_as_text(node):
    result = piped(node, "Grüße\r\n".encode("utf-16"), "Translate", "this")
    assert (result.returncode, result.stdout.decode(), result.stderr) == (0, f"{SHOWN}\n", b"")


@pytest.mark.parametrize(
    ("data", "arguments", "message"),
    [
        (b" \n", [], "nothing to ask"),
        (b"\xff\x00\x80", [], "not UTF-8"),
        (b"x" * 5000, [], "maximum context length"),
        (b"Hi", ["--model", "other"], "no model 'other'"),
    ],
    ids=["empty", "binary", "long", "unknown model"],
)
def test_a_question_that_cannot_be_asked_says_why(node, data, arguments, message):
    result = piped(node, data, *arguments)
    assert result.returncode == 1 and message in result.stderr.decode() and b"Traceback" not in result.stderr


def test_a_conversation_outlasts_ctrl_c_and_mistakes(node):
    with Terminal("chat", "--url", node.url) as terminal:

        def say(text, expected):
            terminal.until("\n> ")
            terminal.type(f"{text}\n")
            return terminal.until(expected)

        terminal.until("Chatting with brief")
        assert f"{SHOWN}\r\n" in say('"""one\ntwo"""', "tokens")
        say("/model other", "no model 'other'")
        say("/nonsense", "no command /nonsense")
        say("/model endless", "Chatting with endless")
        say("Go", "on>on>on>")
        terminal.interrupt()
        terminal.until("stopped")
        node.wait(lambda: not any(d["active_requests"] for d in node.status()["deployments"]), "it to stop")
        say("/help", "/clear")
        terminal.until("\n> ")
        terminal.type("\x04")
        assert terminal.process.wait(60) == 0


class Scripted:
    """Stands for the client. Each answer is a list of deltas, or of exceptions to raise."""

    def __init__(self, *answers):
        self.answers = list(answers)
        self.sent = []

    def stream(self, path, body):
        self.sent.append([message["content"] for message in body["messages"]])
        for delta in self.answers.pop(0):
            if delta is KeyboardInterrupt:
                raise delta
            yield {"choices": [{"delta": delta, "finish_reason": None}]}


def test_history_keeps_what_was_answered_and_reasoning_goes_to_stderr(capsys):
    client = Scripted(
        [{"reasoning_content": "[b]Hm\x07"}, {"content": "A"}],
        [{"content": "B"}, KeyboardInterrupt],
        [KeyboardInterrupt],
        [{"content": "D"}],
    )
    conversation = Conversation(client, {}, system="S")
    assert [conversation.ask(question).ending for question in "abcd"] == ["", "stopped", "stopped", ""]
    assert client.sent[-1] == ["S", "a", "A", "b", "B", "d"]
    assert capsys.readouterr() == ("A\nB\nD\n", "[b]Hm\\x07\n\n")


def test_watching_shows_the_ring_and_events_until_ctrl_c(node):
    with Terminal("status", "--watch", "--url", node.url) as terminal:
        terminal.until("brief is ready on 1 node")
        terminal.until("Busy")
        terminal.interrupt()
        assert "Traceback" not in terminal.until("\x1b[?25h")  # the cursor comes back
        assert terminal.process.wait(60) == 0


def test_the_banner_gives_the_nodes_real_addresses(node):
    node.wait(lambda: "ringlet status" in node.log, "the banner")
    assert f"Dashboard  {node.url}/\n" in node.log and f"ringlet chat --url {node.url}\n" in node.log
    assert f"ringlet serve --key KEY --peer {node.peer_address}\n" in node.log


def test_version_and_help():
    assert ringlet("--version").stdout == f"ringlet {__version__}\n"
    assert "ringlet status --watch" in ringlet("status", "-h").stdout


@pytest.mark.parametrize("line", [line for examples in EXAMPLES.values() for _, line in examples])
def test_each_example_in_the_help_parses(line):
    name, *arguments = shlex.split(line.partition(" <")[0])
    assert typer.main.get_command(app).commands[name].make_context(name, arguments).args == []
