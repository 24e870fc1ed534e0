from types import SimpleNamespace

from cluster.adapters.patterns import Patterns


async def test_a_run_of_combining_marks_hides_nothing_after_it():
    """Normalizing it whole would take longer than the suite allows a test."""
    text = "a" + "\u0301" * 1_000_000 + "\u0316" * 1_000_000 + " cafe\u0301"
    adapter = SimpleNamespace(name="coffee", patterns=("café",))
    assert await Patterns().matching([adapter], [text]) == {"coffee"}
