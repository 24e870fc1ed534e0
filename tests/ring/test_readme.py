"""The README's first screen, on two hosts with every default. A tiny model stands in for the user's choice."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cluster.cli.launch import Daemon
from tests.support.models import END_OF_TURN, scripted_llama
from tests.support.network import Network

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text()


def test_two_machines_answer(tmp_path):
    if not shutil.which("curl"):
        pytest.skip("needs curl")
    first, _, other, *uses = "".join(re.findall(r"```sh\n(.*?)```", README, re.DOTALL)).splitlines()
    folder = scripted_llama(tmp_path / "model", [*b">Hi!", END_OF_TURN])
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with Network() as network:

        def serve(name, line, *flags):
            host = network.host()
            recipe = subprocess.check_output(
                [*shlex.split(line, comments=True), "--dry-run", "--no-print-directory"], cwd=ROOT, text=True
            )
            words = shlex.split(recipe.splitlines()[-1])
            assert words[:2] == [".venv/bin/ringlet", "serve"]
            return host, network.enter_context(
                Daemon(tmp_path / name, *words[2:], *flags, prefix=host.prefix)
            )

        _, a = serve("a", first, "--model", str(folder))
        key = a.wait(lambda: re.search(r"ringlet serve --key (\S+)\n", a.log), "the line to paste")[1]
        host, b = serve("b", other.replace("KEY", key))
        b.wait(lambda: " joined" in b.log and b.url, "the two to meet")
        b.wait(lambda: "so this one is now" in a.log + b.log, "one to give up the host name that they share")
        _, chat, reply = (
            subprocess.check_output(
                [*host.prefix, "sh", "-c", line], env=os.environ | path, input="", text=True
            )
            for line in uses
        )
        assert chat.strip() == json.loads(reply)["choices"][0]["message"]["content"] == "Hi!"


@pytest.mark.parametrize("page", sorted([*ROOT.glob("*.md"), *ROOT.glob("[de]*/*.md")]), ids=lambda p: p.stem)
def test_the_manuals_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
