"""The dashboard in Chromium, from a node with no model to its first answer."""

import re

from playwright.sync_api import expect

from tests.support import hub as hub_double
from tests.support.dashboard import PHONE, ask, button
from tests.support.models import END_OF_TURN, scripted_llama

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_one_click_on_a_model_that_fits_leads_to_a_first_answer(page, cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(hub_double, "REPO", REPOSITORY)
    with hub_double.Hub(scripted_llama(tmp_path / "model", [*b">Hi, you!", END_OF_TURN])) as hub:
        environment = hub.environment(tmp_path / "hub") | {"OLLAMA_MODELS": str(tmp_path / "ollama")}
        node = cluster.start("a", "--memory", "1G", environment=environment)
        page.goto(node.url)
        tiles = page.get_by_role("list", name="Models that fit").get_by_role("button")
        expect(tiles).to_have_text([re.compile(rf"smollm2:{size}.*\d tokens/s") for size in ("360m", "135m")])
        expect(page.locator("#too-large")).to_contain_text("qwen3:8b")
        assert hub.requests == 0

        expect(page.get_by_label("Model to load")).to_be_in_viewport(ratio=1)
        expect(button(page, "Load")).to_be_in_viewport(ratio=1)
        assert page.locator("#model-list p").bounding_box()["width"] > 200
        page.set_viewport_size(PHONE)
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]

        tiles.first.click()  # the hub lacks this one
        expect(page.locator("#welcome-result")).to_contain_text("SmolLM2-360M-Instruct")
        tiles.last.dblclick()
        expect(page.get_by_label("Model to chat with")).to_have_value(REPOSITORY)
        expect(page.locator("#welcome")).to_be_hidden()
        ask(page, "Hello")
        expect(page.locator(".markdown p")).to_have_text("Hi, you!")
        expect(page.locator(".author")).to_have_text("SmolLM2-135M-Instruct")

        button(page, f"Unload {REPOSITORY}").click()
        expect(page.locator("#welcome")).to_contain_text("Or try another model")
        ask(page, "Again")
        expect(page.locator(".markdown p")).to_have_text(["Hi, you!"] * 2)
