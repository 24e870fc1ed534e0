"""The commands that stay open in a terminal: `chat` and `status --watch`."""

import json
import shlex
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import typer

from cluster import __version__
from cluster.cli.conversation import Conversation
from cluster.cli.examples import EXAMPLES
from cluster.cli.main import app
from tests.support.cluster import Cluster, ringlet
from tests.support.models import END_OF_TURN, scripted_llama
from tests.support.terminal import PROMPT, Terminal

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


def test_a_conversation_outlasts_ctrl_c_and_mistakes(node, tmp_path):
    with Terminal("chat", "--url", node.url, "--home", tmp_path) as terminal:

        def say(text, expected):
            terminal.until(PROMPT)
            terminal.type(f"{text}\r")
            return terminal.until(expected)

        terminal.until("Chatting with brief")
        say('"""one', "one")
        assert f"{SHOWN}\r\n" in say('two"""', "tokens")
        say("/image absent.png", "can't read absent.png")
        say("/model other", "no model 'other'")
        say("/nonsense", "no command /nonsense")
        say("/model endless", "Chatting with endless")
        say("Go", "on>on>on>")
        terminal.interrupt()
        terminal.until("stopped")
        node.wait(lambda: not any(d["active_requests"] for d in node.status()["deployments"]), "it to stop")
        say("/help", "/clear")
        terminal.until(PROMPT)
        terminal.type("\x04")
        assert terminal.process.wait(60) == 0


class Recorder(BaseHTTPRequestHandler):
    """Plays a node that answers "Noted", and keeps each chat's last message."""

    def log_message(self, *_):
        pass

    def reply(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        self.reply(json.dumps({"data": [{"id": "recorder"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.append(body["messages"][-1]["content"])
        chunk = {"choices": [{"delta": {"content": "Noted"}, "finish_reason": "stop"}]}
        self.reply(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n")


@pytest.fixture
def recorder():
    with HTTPServer(("127.0.0.1", 0), Recorder) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def test_a_paste_is_one_message_and_history_outlasts_the_command(recorder, tmp_path):
    for keys in ("\x1b[200~def f():\r\treturn 1\r\r/exit\x1b[201~\r", "\x1b[A\r"):  # a paste, and then Up
        with Terminal("chat", "--url", recorder.url, "--home", tmp_path) as terminal:
            terminal.until(PROMPT)
            terminal.until(">")
            terminal.type(keys)
            terminal.until("Noted")
    assert recorder.asked == ["def f():\n\treturn 1\n\n/exit"] * 2
    assert (tmp_path / "chat-history-1").stat().st_mode & 0o077 == 0


def test_an_image_goes_with_one_message_as_a_data_url(recorder, tmp_path):
    photo = tmp_path / "my photo.PNG"
    photo.write_bytes(b"\x89PNG")
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw=="}}
    assert piped(recorder, b"What?", "--image", photo).stdout == b"Noted\n"
    with Terminal("chat", "--url", recorder.url, "--home", tmp_path) as terminal:
        for line, expected in ((f"/image '{photo}' ", "next message"), ("What?", "Noted"), ("And?", "Noted")):
            terminal.until(PROMPT)
            terminal.type(f"{line}\r")
            terminal.until(expected)
    assert recorder.asked == [[image, {"type": "text", "text": "What?"}]] * 2 + ["And?"]
    assert b"not named as an image" in piped(recorder, b"What?", "--image", __file__).stderr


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
