"""The quick examples, as a user runs them."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.dialects import GREETING


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("openai_client.py", [f"{GREETING}\n"]),
        ("tools.py", ["weather(", "°C", GREETING]),
        ("structured_output.py", ["sentiment=", "stars="]),
    ],
)
def test_an_example_runs(served, name, expected):
    example = Path(__file__).parents[3] / "examples" / name
    output = subprocess.check_output([sys.executable, example, "--url", served.url, "hello"], text=True)
    assert all(words in output for words in expected), output
