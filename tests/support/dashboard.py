"""What a user does on the dashboard."""

import json

from playwright.sync_api import expect

TOKEN = "the token"
ADMIN = {"Authorization": f"Bearer {TOKEN}"}
COMPLETIONS = "**/v1/chat/completions"
PHONE = {"width": 360, "height": 640}


def sign_in(page, node, token):
    page.goto(node.url)
    page.get_by_label("Token", exact=True).fill(token)
    page.keyboard.press("Enter")


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def send(page, question):
    page.get_by_label("Message").fill(question)
    page.keyboard.press("Enter")


def ask(page, question):
    """Gives the request's body, once the answer has ended."""
    with page.expect_request(COMPLETIONS) as sent:
        send(page, question)
    expect(page.locator("#send")).to_have_text("Send")
    return sent.value.post_data_json


def script_answer(page, text):
    """Gives the page this answer in place of the model's."""
    chunk = json.dumps({"choices": [{"delta": {"content": text}}]})
    page.route(COMPLETIONS, lambda route: route.fulfill(body=f"data: {chunk}\n\ndata: [DONE]\n\n"))
