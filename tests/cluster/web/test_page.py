"""The dashboard in Chromium, on one node that needs a token."""

import contextlib
import json
import random
import re

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import expect

from tests.support.cluster import Cluster
from tests.support.models import END_OF_TURN, scripted_llama

TOKEN = "the token"
LONG_NAME = "a-name-that-is-far-too-long-" * 3


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    model = scripted_llama(folder / "greeter", [*b">Hi, you!", END_OF_TURN])
    with Cluster(folder) as cluster:
        yield cluster.start("a", "--name", LONG_NAME, "--model", model, "--api-key", TOKEN)


@pytest.fixture
def opened(page, node):
    page.goto(node.url)
    page.get_by_label("Token", exact=True).fill(TOKEN)
    page.keyboard.press("Enter")
    expect(page.get_by_label("Model to chat with")).to_have_value("greeter")
    return page


def ask(page, question):
    """Gives the request's body, once the answer has ended."""
    page.get_by_label("Message").fill(question)
    with page.expect_request("**/v1/chat/completions") as sent:
        page.keyboard.press("Enter")
    expect(page.locator(".answer").last).to_have_attribute("aria-busy", "false")
    return sent.value.post_data_json


def test_only_the_page_itself_is_served_without_the_token(node):
    with contextlib.closing(node.connect()) as connection:
        connection.request("GET", "/static/main.js")
        response = connection.getresponse()
        assert (response.status, response.headers.get_content_type()) == (200, "text/javascript")
        assert "default-src 'none'" in response.headers["Content-Security-Policy"]
    assert node.call("/cluster/events")[0] == 401
    for path in ("/static/missing.js", "/static/..%2Fdaemon.py"):
        assert node.call(path)[0] == 404


def test_it_asks_for_the_token_until_it_is_right_and_keeps_it_for_the_tab(page, node):
    page.goto(node.url)
    field = page.get_by_label("Token", exact=True)
    expect(field).to_be_focused()
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("dialog")).to_contain_text("refused that token")
    field.fill(f" {TOKEN} ")
    page.keyboard.press("Enter")
    expect(page.locator("#connection")).to_have_text("live")
    page.reload()
    expect(page.locator("#connection")).to_have_text("live")
    assert not field.is_visible() and page.evaluate("localStorage.length") == 0


def test_a_conversation_by_keyboard_alone_carries_its_history(opened):
    page = opened
    page.reload()
    expect(page.get_by_label("Model to chat with")).to_be_visible()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Message")).to_be_focused()
    page.keyboard.type("one")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("two\n")
    expect(page.locator(".answer")).to_have_attribute("aria-busy", "false")
    assert [message["content"] for message in ask(page, "more")["messages"]] == [
        "one\ntwo",
        "Hi, you!",
        "more",
    ]

    page.get_by_role("button", name="New chat").press("Enter")
    page.get_by_role("button", name="Settings").press("Enter")
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Longest answer").fill("2")
    assert [message["role"] for message in ask(page, "again")["messages"]] == ["system", "user"]
    expect(page.locator(".answer")).to_have_text(re.compile("Hi2 tokens.*reached the limit"))


def test_a_refused_question_shows_why_and_goes_back_to_the_box(opened):
    ask(opened, "x" * 5000)
    expect(opened.locator(".answer .error")).to_contain_text("maximum context length")
    expect(opened.get_by_label("Message")).to_have_value("x" * 5000)
    assert len(ask(opened, "shorter")["messages"]) == 1


def test_reasoning_folds_away_and_a_stream_that_breaks_says_so(opened):
    deltas = [{"reasoning_content": "<b>Hm"}, {"reasoning_content": "m."}, {"content": "**So**"}]
    body = "".join(f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n" for delta in deltas)
    opened.route("**/v1/chat/completions", lambda route: route.fulfill(body=body))
    ask(opened, "Think")
    expect(opened.locator(".answer .markdown strong")).to_have_text("So")
    expect(opened.locator(".answer .error")).to_contain_text("broke in mid-answer")
    expect(opened.get_by_text("<b>Hmm.")).to_be_hidden()
    opened.get_by_text("Reasoning").click()
    expect(opened.get_by_text("<b>Hmm.")).to_be_visible()


def test_models_load_and_unload(opened, tiny):
    page, row = opened, opened.locator("#model-list li", has_text="tiny")
    page.get_by_label("Model to load").fill("/no/such/folder")
    page.keyboard.press("Enter")
    expect(page.locator("#load-result")).to_contain_text("no such folder")

    page.get_by_label("Model to load").fill(str(tiny))
    page.get_by_label("Precision").select_option("q4")
    page.get_by_role("button", name="Load", exact=True).click()
    expect(row).to_contain_text(re.compile("ready.*q4"))
    page.get_by_label("Model shown in the ring").select_option("tiny")
    expect(page.locator("#ring .layer")).to_have_count(4)

    page.get_by_role("button", name="Unload tiny").press("Enter")
    expect(page.locator("#event-list")).to_contain_text("tiny was unloaded")
    expect(page.get_by_role("button", name="Load tiny", exact=True)).to_be_focused()


def test_it_fits_a_phone_in_both_themes(opened):
    ask(opened, "w" * 300)
    opened.set_viewport_size({"width": 320, "height": 640})
    assert opened.evaluate("document.documentElement.scrollWidth") == 320
    brightness = "parseInt(getComputedStyle(document.body).backgroundColor.slice(4))"
    assert opened.evaluate(brightness) > 200
    opened.get_by_role("button", name="Dark theme").click()
    opened.reload()
    expect(opened.get_by_role("button", name="Light theme")).to_be_visible()
    assert opened.evaluate(brightness) < 50


RENDER = """async (texts) => {
  const { markdown } = await import("./static/markdown.js");
  const { update } = await import("./static/dom.js");
  const box = document.createElement("div");
  return texts.map((text) => (update(box, markdown(text)), box.innerHTML));
}"""

SAMPLES = [
    "# One\n\n### Three *deep*\ntext\nmore\n\n---\n\n* * *",
    "**bold** *it* ***both*** __b__ _i_ ~~gone~~ **a *b* c** *a **b** c* **a *b***",
    r"snake_case_name, 2 * 3 * 4, \*not\*, `a*b*c`, `` a`b ``, **`x`**, **a**, **b**",
    "```python\ndef f():\n    return '<b>' # *x*\n\n```\nafter\n\n````\n```\n````\n\n~~~\nunfinished",
    "- a\n- b\n  - c\n  - d\nlazy\n- e\n\n3. x\n4. y\n\n   second\n\n   ```\n   code\n   ```\n5. z\n\nend",
    "Steps:\n1. **One**: first\n2. Two\n   * inner",
    "> quoted\n> - item\n>\n> > deeper",
    "| a | b |\n| --- | --- |\n| `1` | x \\| y |\n| 2 |\n\nafter",
    "[site](https://example.com/a_(b)) and <https://example.com/x> [**b**](mailto:a@example.com)",
    "<script>alert(1)</script> <img src=x onerror=alert(1)> [x](javascript:alert(1)) a < b & c",
]


def essence(markup):
    """Without what only styles it: paragraphs' tags, white space around tags, and most attributes."""
    markup = re.sub(r'</?p>|\s(class|title|target|rel|tabindex|data-language)="[^"]*"', "", markup)
    return re.sub(r"\s*\n\s*", "", markup.replace(" />", ">").replace("&quot;", '"'))


def test_markdown_agrees_with_markdown_it(opened):
    reference = MarkdownIt("js-default")
    assert list(map(essence, opened.evaluate(RENDER, SAMPLES))) == [
        essence(reference.render(s)) for s in SAMPLES
    ]


def test_no_text_becomes_anything_but_plain_markup(opened):
    pieces = [
        *"*_`~#>-|[]()!\\<\n\n  \"'",
        "```",
        "1. ",
        "word",
        "<img src=x>",
        "](javascript:x)",
        "](https://example.com)",
    ]
    generator = random.Random(1)
    texts = ["".join(generator.choices(pieces, k=40)) for _ in range(500)]
    texts += [sample[:end] for sample in SAMPLES for end in range(len(sample))]  # as they stream
    texts += [
        piece * 5000 for piece in (">", "- ", "*a ", "**a ", "_a ", "[", "`a ``", "[a](", "\\", " ", "|")
    ]
    markup = "".join(opened.evaluate(RENDER, [*texts, "![secret](https://example.com/a.png)"]))
    allowed = "p h1 h2 h3 h4 h5 h6 hr pre code blockquote ul ol li table thead tbody tr th td em strong s a"
    assert set(re.findall(r"<(\w+)", markup)) <= set(allowed.split())
    assert all(href.startswith(("https://", "mailto:")) for href in re.findall(r'<a href="([^"]*)', markup))
