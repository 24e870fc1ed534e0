import pytest
from playwright.sync_api import expect

from tests.support.browser import CHROMIUM, chromium

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("there is no Chromium on PATH, and CHROMIUM names none")
    with chromium() as opened:
        yield opened


@pytest.fixture
def page(browser):
    """It must raise nothing, keep to its content security policy, open no alert and call no other site."""
    faults, origins = [], set()
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        page = context.new_page()
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on(
            "console",
            lambda line: (
                line.type == "error" and "Failed to load" not in line.text and faults.append(line.text)
            ),
        )
        page.on("request", lambda request: origins.add(request.url.split("/")[2]))
        yield page
    assert not faults and len(origins) == 1
