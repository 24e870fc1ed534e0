"""What callers can send to real daemons that have 256 files and 2 GiB each."""

import contextlib
import resource
import select
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import costly
from tests.support.cluster import Cluster, patched
from tests.support.costly import CHAT, HELLO, reply_on
from tests.support.models import tiny_llama

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the limits are set as Linux sets them")

ENDLESS_TEMPLATES = {
    "{{ messages[0].content }}{{ 9**(9**9) }}": "processor time",
    "{{ messages[0].content }}{{ 'a' * 5000000000 }}": "memory",
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}{{ messages }}": "processor time",
}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """The first may raise its limit on files, and the second may not."""
    folder = tmp_path_factory.mktemp("costly")
    model = tiny_llama(folder / "wide", vocab_size=49152)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))  # for the clients
    with Cluster(folder) as cluster:
        flags = ("--memory", "1G")
        cluster.start("a", *flags, "--model", model, environment=patched("limits", HARD_FILES=str(hard)))
        cluster.start("b", *flags, join="a", environment=patched("limits", HARD_FILES="256"))
        yield cluster.ready(2, "a", "b")


@pytest.fixture(autouse=True)
def undisturbed(request):
    """After each test the nodes give the same answer, from the same plan."""
    if "pair" not in request.fixturenames:
        yield
        return
    pair = request.getfixturevalue("pair")
    before = [(ordinary(node), node.deployment()["plan"]) for node in pair]
    yield
    assert not [line for node in pair for line in node.log.splitlines() if "was lost" in line]
    assert [(ordinary(node), node.deployment()["plan"]) for node in pair] == before


def ordinary(node):
    assert node.call("/health")[0] == 200
    status, reply = node.call(CHAT, {"messages": HELLO, "max_tokens": 4, "temperature": 0, "logprobs": True})
    assert status == 200, reply
    return reply["choices"]


def at_once(node, path, body, count):
    """Sends the body from several clients, beside an ordinary request, and returns their replies."""
    with ThreadPoolExecutor(count) as pool:
        replies = [pool.submit(lambda: reply_on(costly.send(node.url, path, body))) for _ in range(count)]
        ordinary(node)
        return [reply.result() for reply in replies]


def test_the_soft_limit_on_files_is_raised(pair):
    limits = [psutil.Process(node.process.pid).rlimit(resource.RLIMIT_NOFILE) for node in pair]
    assert limits[0][0] == min(8192, limits[0][1]) and limits[1] == (256, 256)


def test_300_requests_are_answered_with_256_files(pair):
    body = costly.encoded({"prompt": "hi", "max_tokens": 1})
    clients = [costly.send(pair[1].url, "/v1/completions", body) for _ in range(300)]
    assert [reply_on(client)[0] for client in clients] == [200] * 300


@pytest.mark.parametrize("index", [0, 1])
def test_1100_silent_connections_stop_nobody(pair, index):
    with contextlib.ExitStack() as stack:
        for _ in range(1100):
            stack.enter_context(costly.connect(pair[index].url))
        assert ordinary(pair[index])


def test_64_prompts_with_48000_biases_are_answered(pair):
    for node in pair:
        [(status, text)] = at_once(node, "/v1/completions", costly.many_biases(), 1)
        assert status == 200 and text.count('"finish_reason"') == 64


def test_bodies_of_empty_lists_are_refused(pair):
    for status, text in at_once(pair[0], "/v1/completions", costly.empty_lists(), 5):
        assert status == 400 and "arrays and objects" in text


def test_a_slow_schema_is_refused_and_is_dropped_when_its_caller_leaves(pair):
    node = pair[0]
    clients = [costly.send(node.url, CHAT, costly.slow_schema()) for _ in range(6)]
    ordinary(node)
    structured = {"messages": HELLO, "max_tokens": 4, "response_format": {"type": "json_object"}}
    assert node.call(CHAT, structured)[0] == 200
    assert len(select.select(clients, [], [], 0)[0]) < len(clients)  # it didn't wait for them all
    for client in clients:
        client.close()
    [(status, text)] = at_once(node, CHAT, costly.slow_schema(), 1)
    assert status == 400 and "grammar of the JSON schema took over" in text


def test_a_million_emoji_are_refused(pair):
    for status, text in at_once(pair[0], CHAT, costly.emoji_chat(), 6):
        assert status == 400 and "context_length_exceeded" in text
    status, reply = pair[0].call("/tokenize", {"text": costly.EMOJI})
    assert status == 400 and "too many to tokenize" in reply["error"]["message"]


def test_200_stalled_uploads_stay_within_the_bound(pair):
    node = pair[0]
    with contextlib.ExitStack() as stack:
        for _ in range(200):
            stack.enter_context(costly.stalled_upload(node.url))
        assert ordinary(node)
        assert psutil.Process(node.process.pid).memory_info().rss < 2 << 30


@pytest.mark.parametrize(("template", "words"), ENDLESS_TEMPLATES.items(), ids=["power", "string", "loops"])
def test_an_endless_template_is_refused_at_loading(pair, tiny, tmp_path, template, words):
    folder = shutil.copytree(tiny, tmp_path / "endless")
    (folder / "chat_template.jinja").write_text(template)
    status, reply = pair[0].call("/cluster/load", {"model": str(folder), "dry_run": True})
    assert (
        status == 400 and "chat template" in reply["error"]["message"] and words in reply["error"]["message"]
    )


def test_a_template_that_is_endless_for_one_chat_refuses_that_chat(cluster, tiny, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{{ messages[-1].content }}{% if power %}{{ power ** (9**9) }}{% endif %}")
    node = cluster.start("a", "--model", tiny, "--chat-template", template)
    status, reply = node.call(CHAT, {"messages": HELLO, "chat_template_kwargs": {"power": 9}})
    assert status == 400 and "chat template took over 3 s" in reply["error"]["message"]
    assert ordinary(node)
    sandboxes = psutil.Process(node.process.pid).children()
    node.process.kill()
    assert sandboxes and all(gone(each) for each in sandboxes)


@pytest.mark.parametrize(
    ("template", "words"),
    [("{{ if .System }}{{ .System }}{{ end }}{{ .Prompt }}", "Go"), ("Be brief.", "template")],
)
def test_what_is_no_jinja_template_is_refused_at_start(cluster, tiny, tmp_path, template, words):
    (tmp_path / "template").write_text(template)
    node = cluster.start("a", "--model", tiny, "--chat-template", tmp_path / "template")
    assert node.process.wait(120) != 0 and words in node.log and "API" not in node.log


def gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for _ in range(600):
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(0.1)
        return False
    return True
