"""Takes the dashboard in each of its states, from real nodes with tiny models. `scripts.screenshot` runs it."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from playwright.sync_api import Browser, Page, expect

from tests.support.cluster import Cluster, Node
from tests.support.dashboard import ask, button, script_answer
from tests.support.hub import REPO, Hub
from tests.support.models import tiny_llama

SIZES = {"desktop": {"width": 1280, "height": 800}, "phone": {"width": 390, "height": 844}}
PATIENCE_MS = 60_000
TRANSITION_MS = 900
ANSWER = r"""The roots of \(ax^2 + bx + c\) are:

$$x = \frac{-b \pm \sqrt{b^2 - 4ac}}{2a}$$

```python
def roots(a, b, c):  # real ones only
    root = math.sqrt(b**2 - 4 * a * c)
    return [(-b + sign * root) / (2 * a) for sign in (1, -1)]
```

| Written | Means |
| --- | --- |
| `a|b` | Either, and 2*3*4 = 24 |

Python هي لغة برمجة سهلة التعلم."""


class Camera:
    def __init__(self, page: Page, node: Node, folder: Path) -> None:
        self._page = page
        self._node = node
        self._folder = folder

    def take(self, state: str, selector: str, text: str) -> None:
        """Takes each width and theme, once the element has the text."""
        expect(self._page.locator(selector).first).to_contain_text(text, timeout=PATIENCE_MS)
        self._page.mouse.move(0, 0)
        self._page.wait_for_timeout(TRANSITION_MS)
        for size, viewport in reversed(SIZES.items()):
            self._page.set_viewport_size(viewport)
            self._page.evaluate("scrollTo(0, 0)")
            for theme in ("light", "dark"):
                self._page.emulate_media(color_scheme=theme)
                expect(self._page.locator("html")).to_have_attribute("data-theme", theme)
                self._page.screenshot(path=self._folder / f"{state}-{size}-{theme}.png", full_page=True)

    @contextlib.contextmanager
    def frozen(self, is_wanted: Callable[[Any], bool]) -> Iterator[None]:
        """Keeps showing the page the first status that is wanted, for a state that soon passes."""

        def look() -> Any:
            status = self._node.status()
            return is_wanted(status) and status

        status = self._node.wait(look, "the state")
        self._page.route("**/cluster/status", lambda route: route.fulfill(json=status))
        yield
        self._page.unroute("**/cluster/status")


def take_states(browser: Browser, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        homes = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        hub = stack.enter_context(Hub(tiny_llama(homes / "on-hub", num_hidden_layers=12)))
        cluster = stack.enter_context(Cluster(homes, show_logs=False))
        environment = hub.environment(homes / "hub")
        node = cluster.start("desktop", "--memory", "4G", environment=environment)
        laptop = cluster.start("laptop", "--memory", "3G", join="desktop", environment=environment)
        page = stack.enter_context(browser.new_page(viewport=SIZES["desktop"]))
        page.goto(node.url)
        camera = Camera(page, node, folder)
        camera.take("empty", "#suggestions", "2 nodes")

        def load(model: object) -> None:
            page.get_by_label("Model to load").fill(str(model))
            page.keyboard.press("Enter")

        vast = tiny_llama(homes / "vast", max_position_embeddings=1 << 26)
        page.get_by_label("Context").fill(str(1 << 26))
        load(vast)
        camera.take("too-large", "#ring", "Too large")
        node.call("/cluster/remove", {"model": vast.name})
        page.get_by_label("Context").fill("")

        hub.fault = lambda name, start: 404 if start > 100_000 else None
        load(REPO)
        camera.take("failed", "#ring", "Failed")

        hub.fault = lambda name, start: None
        hub.delay = 0.2
        button(page, f"Retry {REPO}").click()
        with camera.frozen(_is_partly_loaded):
            hub.delay = 0
            camera.take("loading", "#ring", "loaded")

        node.wait_ready(2)
        node.call("/cluster/load", {"model": str(tiny_llama(homes / "twins")), "replicas": 2})
        node.call("/cluster/load", {"model": str(tiny_llama(homes / "grouped")), "split": "tensors"})
        page.get_by_label("Model to chat with").select_option("grouped")
        script_answer(page, ANSWER)
        ask(page, "How do I solve a quadratic?")
        camera.take("several", ".markdown math", "x")
        page.get_by_label("Model to chat with").select_option("twins")
        button(page, "Settings").click()
        camera.take("replicas", "#replicas", "Replica 1")

        page.get_by_label("Model to chat with").select_option(REPO)
        button(page, "History").click()
        laptop.process.kill()
        with camera.frozen(lambda status: any(each["state"] == "lost" for each in status["nodes"])):
            camera.take("recovering", "#ring", "Recovering")

        for model in (REPO, "twins", "grouped"):
            node.call("/cluster/unload", {"model": model})
        page.get_by_label("Model to load").fill("twins")
        button(page, "Check fit").click()
        camera.take("unloaded", "#welcome:not([hidden]) #too-large", "qwen3:8b")


def _is_partly_loaded(status: Any) -> bool:
    loading = [each for each in status["deployments"] if each["state"] == "loading"]
    return any(stage["loaded"] > 0.2 for each in loading for stage in each["stages"])
