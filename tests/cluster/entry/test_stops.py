from hypothesis import given
from hypothesis import strategies as st

from cluster.entry.stops import StopFilter

words = st.text("ab", max_size=7)


@given(st.lists(words, max_size=8), st.lists(words, max_size=3))
def test_the_text_ends_where_the_first_stop_completes_however_it_arrives(pieces, stops):
    text = "".join(pieces)
    cuts = [
        end - len(s)
        for end in range(len(text) + 1)
        for s in sorted(stops, key=len)[::-1]
        if s and text[:end].endswith(s)
    ]
    cutter = StopFilter(stops)
    assert "".join(map(cutter.add, pieces)) + cutter.flush() == text[: cuts[0] if cuts else None]
    assert cutter.stopped == bool(cuts)


def test_only_a_possible_start_is_held_back():
    cutter = StopFilter(["END"])
    assert [cutter.add(piece) for piece in ("the E", "N", "d", " END more")] == ["the ", "", "ENd", " "]
