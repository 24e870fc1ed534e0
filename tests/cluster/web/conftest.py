import pytest
from playwright.sync_api import expect

from tests.support.browser import CHROMIUM, chromium
from tests.support.cluster import Cluster, patched
from tests.support.dashboard import ADMIN, TOKEN, sign_in
from tests.support.models import END_OF_TURN, scripted_llama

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


@pytest.fixture(scope="package")
def node(tmp_path_factory):
    """One node that needs a token. Its `greeter` says "Hi, you!"."""
    folder = tmp_path_factory.mktemp("page")
    model = scripted_llama(folder / "greeter", [*b">Hi, you!", END_OF_TURN])
    flags = ("--name", "a-name-that-is-far-too-long-" * 3, "--memory", "2G", "--api-key", TOKEN)
    with Cluster(folder) as cluster:
        yield cluster.start("a", "--model", model, *flags, environment=patched("leisure"))


@pytest.fixture(scope="package")
def parrot(tmp_path_factory):
    """A model whose answer never ends."""
    return scripted_llama(
        tmp_path_factory.mktemp("models") / "parrot", b">Hey>", max_position_embeddings=131072
    )


@pytest.fixture
def load(node):
    """Loads further models for one test."""

    def load(folder):
        status, reply = node.call("/cluster/load", {"model": str(folder), "draft": "off"}, ADMIN)
        assert status == 200, reply

    yield load
    for model in node.call("/cluster/models", headers=ADMIN)[1]["models"]:
        if model["model"] != "greeter":
            node.call("/cluster/remove", {"model": model["model"]}, ADMIN)
    node.wait(lambda: len(node.call("/cluster/status", headers=ADMIN)[1]["deployments"]) == 1, "the removals")


@pytest.fixture
def opened(page, node):
    sign_in(page, node, TOKEN)
    expect(page.get_by_label("Model to chat with")).to_have_value("greeter")
    return page
