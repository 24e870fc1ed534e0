"""The `ringlet` package. A node runs in a process of its own here, as it would in a user's program."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import ringlet
from cluster.cli.main import app
from ringlet._options import NodeOptions
from tests.support.models import END_OF_TURN, scripted_llama

ROOT = Path(__file__).parents[2]


def run(*arguments):
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, env=variables)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    return result.stdout


def test_a_node_shares_a_ring_and_leaves_its_program_as_it_was(tiny, tmp_path):
    assert run(Path(__file__).with_name("host_program.py"), tiny, tmp_path) == "done\n"


def test_the_example_answers(tmp_path):
    model = scripted_llama(tmp_path / "greeter", [*b">Hi, you!", END_OF_TURN])
    assert run(ROOT / "examples/embedded_node.py", "Hello", "--model", model) == "Hi, you!\n"


def test_its_options_are_the_flags_of_serve():
    flags = {parameter.name for parameter in typer.main.get_command(app).commands["serve"].params}
    assert set(NodeOptions.__annotations__) == flags - {"detach", "as_service"}  # these are about a process


def test_the_typed_keywords_are_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts/write_node_options.py"))
    assert script["TARGET"].read_text() == script["source"](), "run scripts/write_node_options.py"


def test_the_manual_names_all_that_is_public():
    named = set(
        re.findall(r"^\| `(?:node|ringlet)\.(\w+)", (ROOT / "docs/python.md").read_text(), re.MULTILINE)
    )
    assert named == {*ringlet.__all__, *(name for name in vars(ringlet.Node) if not name.startswith("_"))}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": ["a"]}, "no option 'models'"),
        ({"port": 70000}, "--port: .* less than or equal to 65535"),
        ({"memory": 8}, "--memory: "),
        ({"memory": "lots"}, "not a size"),
        ({"placement": "fastest"}, "'auto' or 'memory'"),
        ({"key": "short"}, "at least 16"),
    ],
)
def test_a_wrong_option_is_refused_before_anything_starts(options, message):
    with pytest.raises(ringlet.Error, match=message):
        ringlet.Node(**options)
