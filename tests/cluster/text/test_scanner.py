import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster.text.prompt import Turn
from cluster.text.reader import Reader
from cluster.text.scanner import Scanner
from cluster.text.style import Style
from tests.support.chats import WEATHER


@given(st.lists(st.tuples(st.text("abc", max_size=4), st.floats(0, 1), st.floats(0, 1)), max_size=12))
def test_it_backs_up_as_an_index_into_the_whole_text_would(steps):
    scanner = Scanner()
    whole = ""
    for text, place, start in steps:
        scanner.add(text)
        whole += text
        at = round(place * len(whole))
        first = round(start * at)
        scanner.at = at
        assert scanner.read_since(first) == whole[first:at]
        assert (scanner.at, scanner.unread()) == (at, whole[at:])


@pytest.mark.parametrize(
    ("start", "filler"),
    [
        ("", "word "),
        ("Hi", "\n"),
        ("<think>", "word "),
        ("<think>Hm", " "),
        ('<tool_call>{"name": "weather", "arguments": {"city": "', "word "),
    ],
)
def test_a_token_copies_none_of_the_text_before_it(start, filler):
    reader = Reader(Turn(Style(), tools=(WEATHER,)))
    reader.add(start)
    reader.add(filler * 50_000)
    reader.add(filler)
    tracemalloc.start()
    try:
        for _ in range(5):
            reader.add(filler)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 20_000
