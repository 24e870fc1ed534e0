"""The dashboard in Chromium: tokens, guests, the list of models and the layout."""

import contextlib
import re

from playwright.sync_api import expect

from tests.support.dashboard import ADMIN, PHONE, TOKEN, ask, button, send, sign_in
from tests.support.models import END_OF_TURN, scripted_llama, tiny_llama


def row(page, model):
    return page.locator(f'#model-list li[data-key="{model}"]')


def posts_of(page):
    """A list that gains the route and the model of each request that manages one."""
    posts = []

    def note(request):
        route = request.url.rpartition("/")[2]
        if route in ("load", "unload", "remove"):
            posts.append((route, request.post_data_json["model"]))

    page.on("request", note)
    return posts


def test_only_the_page_itself_is_served_without_the_token(node):
    with contextlib.closing(node.connect()) as connection:
        connection.request("GET", "/static/main.js")
        response = connection.getresponse()
        assert (response.status, response.headers.get_content_type()) == (200, "text/javascript")
        assert "default-src 'none'" in response.headers["Content-Security-Policy"]
    assert node.call("/cluster/events")[0] == 401
    assert node.call("/cluster/render", {"text": "a"})[0] == 401
    for path in ("/static/missing.js", "/static/..%2Fdaemon.py"):
        assert node.call(path)[0] == 404


def test_rendering_is_bounded_and_stays_out_of_the_log(node):
    status, reply = node.call("/cluster/render", {"text": "a"}, ADMIN | {"x-request-id": "quiet"})
    assert (status, reply) == (200, {"nodes": [{"tag": "p", "attributes": {}, "children": ["a"]}]})
    status, reply = node.call("/cluster/render", {"text": "a" * 200_001}, ADMIN | {"x-request-id": "loud"})
    assert (status, reply["error"]["param"]) == (400, "text")
    node.wait(lambda: "loud POST" in node.log, "the refusal in the log")
    assert "quiet POST" not in node.log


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


def test_a_guest_chats_and_is_offered_no_managing(page, node, load, tiny):
    load(tiny)
    node.call("/cluster/unload", {"model": "tiny"}, ADMIN)
    token = node.call("/cluster/tokens/add", {"name": "ann"}, ADMIN)[1]["token"]
    sign_in(page, node, token)
    expect(page.locator("#models")).to_contain_text("You are a guest")
    expect(row(page, "tiny")).to_contain_text("unloaded")
    expect(page.locator("#models").get_by_role("button")).to_have_text(["Use another token"])
    expect(page.locator("#chat-model option")).to_have_text(["greeter"])
    ask(page, "Hello")
    expect(page.locator(".markdown p")).to_have_text("Hi, you!")
    assert node.call("/cluster/tokens", headers=ADMIN)[1]["tokens"][0]["requests"] == 1

    button(page, "Use another token").click()
    page.get_by_label("Token", exact=True).fill(TOKEN)
    page.keyboard.press("Enter")
    expect(button(page, "Unload greeter")).to_be_visible()


def test_a_model_is_previewed_loaded_as_asked_and_removed(opened, load, tiny):
    page = opened
    page.get_by_label("Model to load").fill("/no/such/folder")
    page.keyboard.press("Enter")
    expect(page.locator("#load-result")).to_contain_text("no such folder")

    page.get_by_label("Model to load").fill(str(tiny))
    page.get_by_label("Precision").select_option("q4")
    page.get_by_label("Context").fill("256")
    button(page, "Check fit").click()
    expect(page.locator("#load-result dd")).to_have_text([re.compile("tokens/s.*context 256")] * 4)
    expect(row(page, "tiny")).to_have_count(0)
    button(page, "Load").click()
    expect(row(page, "tiny")).to_contain_text(re.compile("ready.*q4 · context 256"))

    button(page, "Remove tiny").click()
    button(page, "Cancel").click()
    posts = posts_of(page)
    button(page, "Remove tiny").click()
    button(page, "Remove").click()
    expect(row(page, "tiny")).to_have_count(0)
    assert posts == [("remove", "tiny")] and tiny.exists()


def test_a_model_that_is_too_large_says_so_once_with_what_would_fit(opened, load, tmp_path):
    vast = tiny_llama(tmp_path / "vast", max_position_embeddings=1 << 26)
    opened.get_by_label("Model to load").fill(str(vast))
    opened.get_by_label("Context").fill(str(1 << 26))
    opened.keyboard.press("Enter")
    expect(row(opened, "vast")).to_contain_text(re.compile("too large.*It would fit with"))
    expect(opened.get_by_label("Model to chat with")).to_have_value("greeter")
    opened.get_by_label("Model shown in the ring").select_option("vast")
    expect(opened.locator("#ring")).to_contain_text("Too large")
    expect(opened.locator("#load-result")).to_be_empty()


def test_the_chat_turns_to_a_model_that_is_loaded_and_the_ring_follows_the_chat(opened, load, tmp_path):
    page = opened
    other = scripted_llama(tmp_path / "other", [*b">No.", END_OF_TURN], num_hidden_layers=3)
    ask(page, "Hello")
    page.get_by_label("Model to load").fill(str(other))
    page.keyboard.press("Enter")
    expect(page.get_by_label("Model to chat with")).to_have_value("other")
    expect(page.locator("#ring .layer")).to_have_count(3)

    with page.expect_request("**/v1/chat/completions"):
        button(page, "Retry").click()
    expect(page.locator(".markdown")).to_have_text(["No."])
    page.get_by_label("Model to chat with").select_option("greeter")
    expect(page.locator("#ring .layer")).to_have_count(2)
    assert [each["content"] for each in ask(page, "More")["messages"]] == ["Hello", "No.", "More"]
    expect(page.locator(".author")).to_have_text(["other", "greeter"])


def test_a_double_click_unloads_or_loads_one_model_once(opened, load, tiny):
    page = opened
    load(tiny)
    posts = posts_of(page)
    button(page, "Unload tiny").dblclick(delay=150)
    expect(page.locator("#event-list")).to_contain_text("tiny was unloaded")
    expect(button(page, "Load tiny")).to_be_focused()
    button(page, "Load tiny").dblclick(delay=150)
    expect(row(page, "tiny")).to_contain_text("ready")
    expect(row(page, "greeter")).to_contain_text("ready")
    assert posts == [("unload", "tiny"), ("load", "tiny")]


def test_an_answer_outlasts_slips_and_an_unload_says_that_it_waits(opened, load, parrot):
    page = opened
    load(parrot)
    page.get_by_label("Model to chat with").select_option("parrot")
    page.get_by_label("Message").fill("Go on")
    button(page, "Send").dblclick()
    answer = page.locator(".answer")
    expect(answer).to_contain_text("Hey>Hey>")
    button(page, "Settings").click()
    page.get_by_label("Temperature").press("Enter")

    button(page, "Unload parrot").click()
    expect(row(page, "parrot")).to_contain_text("unloading")
    expect(answer).to_contain_text("unloads when this answer ends")
    expect(answer).to_have_attribute("aria-busy", "true")
    button(page, "Stop").click()
    expect(answer).to_contain_text("stopped")
    expect(row(page, "parrot")).to_contain_text("unloaded")


def test_a_reload_in_mid_answer_keeps_what_had_come(opened, load, parrot):
    load(parrot)
    opened.get_by_label("Model to chat with").select_option("parrot")
    send(opened, "Go on")
    expect(opened.locator(".answer")).to_contain_text("Hey>Hey>")
    opened.reload()
    expect(opened.locator(".answer")).to_contain_text(re.compile("Hey>Hey>.*(cut off|broke)"))
    expect(opened.get_by_label("Model to chat with")).to_have_value("parrot")


def test_on_a_phone_the_models_name_and_the_log_stay_readable(opened):
    ask(opened, "w" * 300)
    opened.set_viewport_size(PHONE)
    button(opened, "Settings").click()
    assert opened.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    assert opened.get_by_label("Model to chat with").bounding_box()["width"] > 280
    assert opened.locator("#messages").bounding_box()["height"] > 150
    expect(opened.locator(".markdown")).to_be_in_viewport()


def test_the_theme_lasts_over_a_reload(opened):
    brightness = "parseInt(getComputedStyle(document.body).backgroundColor.slice(4))"
    assert opened.evaluate(brightness) > 200
    button(opened, "Dark theme").click()
    opened.reload()
    expect(button(opened, "Light theme")).to_be_visible()
    assert opened.evaluate(brightness) < 50
