"""Takes docs/dashboard.png from three real nodes on this machine. It needs Chromium and the `dev` extra.

python -m scripts.screenshot
python -m scripts.screenshot --variants DIR --no-picture
"""

import argparse
import contextlib
import re
import secrets
from pathlib import Path

import platformdirs
from playwright.sync_api import Page, expect

from cluster.cli.launch import LOOPBACK, Daemon
from cluster.machine.limits import usable_cores
from scripts.dashboard_states import SIZES, take_states
from tests.support import forked
from tests.support.browser import chromium

HOMES = platformdirs.user_cache_path("ringlet", False) / "screenshot"  # kept, so weights are converted once
BUDGETS = {"desktop": "3G", "laptop": "2G", "mini": "1500M"}
QUESTION = (
    "Write a short Python function that tests whether a number is prime, and explain it in two bullet points."
)
PATIENCE_MS = 600_000


def start_ring(stack: contextlib.ExitStack, model: str, homes: Path) -> Daemon:
    flags = (*LOOPBACK, "--no-mdns", "--placement", "memory", "--key", secrets.token_hex(16))
    flags += ("--threads", str(usable_cores()))  # one stream keeps one stage busy at a time
    nodes: list[Daemon] = []
    for name, budget in BUDGETS.items():
        own = ["--name", name, "--memory", budget, *(["--peer", nodes[0].peer_address] if nodes else [])]
        own += ["--model", model] if len(nodes) == len(BUDGETS) - 1 else []
        nodes.append(stack.enter_context(Daemon(homes / name, *flags, *own)))
    first = nodes[0]
    first.wait_ready(len(nodes), seconds=3600)
    first.wait(lambda: first.status()["deployments"][0]["covered"], "spare layers", 3600)
    return first


def ask(page: Page, tokens: int) -> None:
    """Returns in mid-answer, once that many tokens have come, or else at its end."""
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("Temperature").fill("0")
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("Message").fill(QUESTION)
    page.keyboard.press("Enter")
    page.get_by_label("Message").blur()
    page.mouse.move(0, 0)
    answer = page.locator(".answer")
    while answer.get_attribute("aria-busy") == "true":
        count = re.search(r"· (\d+) tokens", answer.locator("footer").inner_text())
        if count and int(count[1]) >= tokens:
            return
        page.wait_for_timeout(200)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct:q4")
    parser.add_argument("--tokens", type=int, default=130, help="how far into the answer to take it")
    parser.add_argument("--homes", type=Path, default=HOMES)
    parser.add_argument("--output", type=Path, default=Path("docs/dashboard.png"))
    parser.add_argument("--variants", type=Path, help="a folder for each state, in each width and theme")
    parser.add_argument(
        "--no-picture", action="store_true", help="take only the variants, which need no download"
    )
    arguments = parser.parse_args()

    with chromium() as browser:
        if arguments.variants:
            take_states(browser, arguments.variants)
        if arguments.no_picture:
            return
        with contextlib.ExitStack() as stack:
            node = start_ring(stack, arguments.model, arguments.homes)
            page = browser.new_page(viewport=SIZES["desktop"], color_scheme="dark")
            page.goto(node.url)
            expect(page.get_by_label("Model to chat with")).to_be_visible(timeout=PATIENCE_MS)
            ask(page, arguments.tokens)
            page.screenshot(path=arguments.output)
    print(f"{arguments.output}: {arguments.output.stat().st_size // 1024} KiB")


if __name__ == "__main__":
    forked.prepare()
    main()
