import pytest

from cluster.protocol.frame import FrameSpan
from cluster.ring.page_tables import PageTables


def pages_after(tables, slot, position, rows, first_page, pages):
    (span,) = tables.update([FrameSpan(slot, position, rows, first_page, pages, 0)]).spans
    return span.pages.tolist()


def test_a_slots_table_grows_falls_back_and_starts_afresh():
    tables = PageTables(100)
    assert pages_after(tables, 3, 16, 16, 0, (7, 2)) == [7, 2]
    assert pages_after(tables, 0, 0, 1, 0, (5,)) == [5]
    assert pages_after(tables, 3, 32, 20, 2, (9, 4)) == [7, 2, 9, 4]
    assert pages_after(tables, 3, 33, 1, 2, (9,)) == [7, 2, 9]
    assert pages_after(tables, 3, 0, 3, 0, (1,)) == [1]


@pytest.mark.parametrize(
    "span",
    [
        (64, 0, 1, 0, (1,)),
        (0, 96, 5, 0, (1,) * 7),
        (0, 32, 1, 2, (1,)),
        (1, 16, 1, 1, (1,)),
        (0, 16, 1, 1, ()),
    ],
)
def test_a_span_beyond_the_plan_or_with_a_gap_in_its_table_is_refused(span):
    tables = PageTables(100)
    pages_after(tables, 0, 0, 16, 0, (3,))
    with pytest.raises(ValueError, match="slot"):
        pages_after(tables, *span)
