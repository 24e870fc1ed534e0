"""The dashboard's chat in Chromium: answers, pictures and saved conversations."""

import base64
import json
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.dashboard import COMPLETIONS, PHONE, ask, button, script_answer
from tests.support.vision import file_of, picture, seeing_model

SAMPLE = Path(__file__).parents[1] / "samples" / "chat-1.json"
RICH = r"""2*3*4 = 24, so __init__ gives \(x^2\).

| Code | Means |
| --- | --- |
| `a|b` | or |

```python
def f(): return "<b>"
```

<img src="https://example.com/a.png"> ![secret](https://example.com/b.png)"""

FILL_THE_STORE = """(room) => {
  let filler = "";
  for (let step = 1 << 23; step >= 1; step >>= 1) {
    try {
      localStorage.setItem("filler", filler + "x".repeat(step));
      filler += "x".repeat(step);
    } catch {}
  }
  localStorage.setItem("filler", filler.slice(room));
}"""
HAND_OVER = """(element, [kind, base64, name]) => {
  const data = new DataTransfer();
  data.items.add(new File([Uint8Array.from(atob(base64), (each) => each.charCodeAt(0))], name, { type: "image/png" }));
  const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  element.dispatchEvent(kind === "paste" ? new ClipboardEvent(kind, options) : new DragEvent(kind, options));
}"""


def hand_over(page, kind, data, name="a.png"):
    page.get_by_label("Message").evaluate(HAND_OVER, [kind, base64.b64encode(data).decode(), name])


def test_a_conversation_by_keyboard_alone_carries_its_history(opened):
    page = opened
    page.reload()
    expect(page.get_by_label("Model to chat with")).to_have_value("greeter")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Message")).to_be_focused()
    page.keyboard.type("one")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("two\n")
    expect(page.locator(".answer")).to_have_attribute("aria-busy", "false")
    assert [each["content"] for each in ask(page, "more")["messages"]] == ["one\ntwo", "Hi, you!", "more"]

    button(page, "New chat").press("Enter")
    button(page, "Settings").press("Enter")
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Longest answer").fill("2")
    assert [message["role"] for message in ask(page, "again")["messages"]] == ["system", "user"]
    expect(page.locator(".answer")).to_contain_text(re.compile("Higreeter · 2 tokens.*reached the limit"))


@pytest.mark.parametrize("viewport", [{"width": 1280, "height": 800}, PHONE], ids=["desktop", "phone"])
def test_a_text_longer_than_the_context_shows_why_and_goes_back_to_the_box(opened, viewport):
    opened.set_viewport_size(viewport)
    text = "some words " * 500
    ask(opened, text)
    expect(opened.locator("#chat-error")).to_contain_text("maximum context length")
    expect(opened.locator("#chat-error")).to_be_in_viewport(ratio=1)
    expect(opened.get_by_label("Message")).to_have_value(text)
    assert len(ask(opened, "shorter")["messages"]) == 1
    expect(opened.locator("#chat-error")).to_be_empty()


def test_reasoning_folds_away_and_a_stream_that_breaks_says_so(opened):
    deltas = [{"reasoning_content": "<b>Hm"}, {"reasoning_content": "m."}, {"content": "**So**"}]
    body = "".join(f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n" for delta in deltas)
    opened.route(COMPLETIONS, lambda route: route.fulfill(body=body))
    ask(opened, "Think")
    expect(opened.locator(".answer .markdown strong")).to_have_text("So")
    expect(opened.locator(".answer .error")).to_contain_text("broke in mid-answer")
    expect(opened.get_by_text("<b>Hmm.")).to_be_hidden()
    opened.get_by_text("Reasoning", exact=True).click()
    expect(opened.get_by_text("<b>Hmm.")).to_be_visible()


def test_an_answer_has_maths_and_code_and_can_be_copied_and_seen_raw(opened):
    page = opened
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    script_answer(page, RICH)
    ask(page, "Show me")
    answer = page.locator(".markdown")
    expect(answer.locator("math msup")).to_have_text("x2")
    expect(answer).to_contain_text("2*3*4 = 24, so __init__ gives")
    expect(answer.locator("td")).to_have_text(["a|b", "or"])
    expect(answer.locator('[data-kind="keyword"]')).to_have_text(["def", "return"])
    assert answer.locator("img, b").count() == 0

    button(page, "Copy the code").click()
    expect(button(page, "Copy the code")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == 'def f(): return "<b>"'
    page.evaluate("navigator.clipboard.writeText = undefined")  # as on a page without HTTPS
    button(page, "Copy").click()
    expect(button(page, "Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == RICH
    button(page, "Raw").click()
    assert answer.text_content() == RICH


def test_an_answer_is_shown_as_typed_if_the_node_cannot_render_it(opened):
    opened.route("**/cluster/render", lambda route: route.abort())
    script_answer(opened, "**So**")
    with opened.expect_event("requestfailed", lambda request: request.url.endswith("/render")):
        ask(opened, "Show me")
    expect(opened.locator(".markdown")).to_have_text("**So**")


def test_the_page_builds_only_what_it_allows_whatever_the_tree_holds(opened):
    def element(tag, *children, **attributes):
        return {"tag": tag, "attributes": attributes, "children": children}

    nodes = [
        element("script", "alert(1)"),
        element("img", src="https://example.com/a.png"),
        element("a", "link", href="javascript:alert(1)"),
        element("em", "text", onclick="alert(1)", style="color: red"),
        element("math", element("mglyph", src="https://example.com/b.png"), href="https://example.com"),
    ]
    opened.route("**/cluster/render", lambda route: route.fulfill(json={"nodes": nodes}))
    ask(opened, "Show me")
    expect(opened.locator(".markdown em")).to_be_visible()
    assert opened.locator(".markdown").inner_html() == (
        "<span>alert(1)</span><span></span>link<em>text</em>"
        '<span class="formula" dir="ltr"><math><mrow></mrow></math></span>'
    )


def test_arabic_with_a_latin_word_runs_right_to_left(opened):
    arabic = "Python هي لغة برمجة سهلة"
    script_answer(opened, f"{arabic}\n\n- {arabic}\n\nThe word لغة means language.")
    ask(opened, arabic)
    expect(opened.locator(".markdown li")).to_have_css("direction", "rtl")
    expect(opened.locator(".markdown p").first).to_have_css("direction", "rtl")
    expect(opened.locator(".markdown p").last).to_have_css("direction", "ltr")
    expect(opened.locator(".question p")).to_have_css("direction", "rtl")


def test_conversations_last_over_a_reload_and_can_be_reopened_and_deleted(opened):
    page = opened
    ask(page, "first")
    button(page, "New chat").click()
    ask(page, "second")
    page.reload()
    expect(page.locator(".question")).to_have_text(["second"])
    button(page, "History").click()
    button(page, "first").click()
    expect(page.locator(".markdown p")).to_have_text(["Hi, you!"])
    expect(page.get_by_label("Model to chat with")).to_have_value("greeter")
    assert [each["content"] for each in ask(page, "more")["messages"]] == ["first", "Hi, you!", "more"]

    button(page, "History").click()
    button(page, "Delete first").click()
    button(page, "Delete").click()
    expect(page.locator(".question")).to_have_count(0)
    page.reload()
    button(page, "History").click()
    expect(page.locator('#history [data-action="open"]')).to_have_text(["second"])


def test_the_first_format_opens_beside_damaged_and_later_ones_which_stay(opened):
    sample = SAMPLE.read_text()
    unreadable = {
        "cut": sample[:100],
        "odd": json.dumps({"format": 1, "updated": 1, "turns": [None]}),
        "later": json.dumps(json.loads(sample) | {"format": 2}),
    }
    for name, text in {"sample": sample, **unreadable}.items():
        opened.evaluate("([key, text]) => localStorage.setItem(key, text)", [f"ringlet.1.chat.{name}", text])
    opened.reload()
    button(opened, "History").click()
    expect(opened.locator("#history")).to_contain_text("3 chats can't be read")
    button(opened, "What is this?").click()
    expect(opened.locator(".markdown strong")).to_have_text("dot")
    expect(opened.get_by_role("img", name="Picture 1")).to_have_attribute("width", "1")
    for name, text in unreadable.items():
        assert opened.evaluate("(key) => localStorage.getItem(key)", f"ringlet.1.chat.{name}") == text


def test_a_full_store_says_so_and_loses_no_earlier_chat(opened):
    ask(opened, "first")
    opened.evaluate(FILL_THE_STORE, 0)
    button(opened, "New chat").click()
    ask(opened, "second")
    expect(opened.locator(".markdown")).to_have_text("Hi, you!")
    expect(opened.locator("#chat-unsaved")).to_contain_text("store is full")
    opened.reload()
    button(opened, "History").click()
    expect(opened.locator('#history [data-action="open"]')).to_have_text(["first"])


def test_pictures_come_by_button_paste_and_drop_and_give_way_in_a_full_store(opened, load, tmp_path):
    page = opened
    small = file_of(picture(40, 30))
    hand_over(page, "paste", small)
    expect(page.locator("#chat-error")).to_contain_text("greeter can't see")

    load(seeing_model(tmp_path / "seer", "gemma3"))
    page.get_by_label("Model to chat with").select_option("seer")
    hand_over(page, "drop", b"words", "notes.png")
    expect(page.locator("#chat-error")).to_contain_text("notes.png is not a picture")
    with page.expect_file_chooser() as chooser:
        button(page, "Add a picture").click()
    chooser.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": small})
    expect(page.locator("#attached li")).to_have_count(1)
    for count, (kind, data) in enumerate([("paste", small), ("drop", file_of(picture(4000, 100)))], 2):
        hand_over(page, kind, data)
        expect(page.locator("#attached li")).to_have_count(count)
    button(page, "Remove picture 1").click()

    button(page, "Settings").click()
    page.get_by_label("Longest answer").fill("8")
    page.evaluate(FILL_THE_STORE, 1000)
    *pictures, text = ask(page, "What are these?")["messages"][0]["content"]
    urls = [part["image_url"]["url"] for part in pictures]
    assert urls[0] == f"data:image/png;base64,{base64.b64encode(small).decode()}"
    assert urls[1].startswith("data:image/jpeg") and text["text"] == "What are these?"
    expect(page.locator(".question canvas")).to_have_count(2)
    expect(page.locator(".answer footer")).to_contain_text(re.compile(r"seer · \d tokens?"))
    expect(page.locator("#chat-unsaved")).to_contain_text("without its pictures")
    page.reload()
    expect(page.locator(".question")).to_contain_text(re.compile("2 pictures.*What are these"))
