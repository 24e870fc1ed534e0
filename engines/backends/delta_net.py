"""What the backends' gated delta nets share: the shape, and a batch cut where its state is saved."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from engines.batch import Batch

V = TypeVar("V")

CONV_TAPS = 4
MAX_DELTA_DIM = 256  # the C core's limit
STATE_COLUMNS = 16  # the C core stores a state in strips of so many
SEQUENCES_AT_ONCE = 16  # whose cells torch gathers
ZEROS = -1  # as a source


@dataclass(frozen=True)
class DeltaHeads:
    """A gated delta net's shape. Each value head has a state of [key_dim, value_dim].

    A `qkvz` row is the query heads, the key heads, the value heads, and a gate for each value. All but the
    gates are the convolution's channels.
    """

    keys: int  # heads, and as many of queries
    values: int
    key_dim: int
    value_dim: int
    epsilon: float  # of the output's norm
    # Value head h reads key head h % keys, as in llama.cpp. Otherwise a key head's value heads are neighbours.
    tiled: bool = False

    @property
    def key_width(self) -> int:
        return self.keys * self.key_dim

    @property
    def value_width(self) -> int:
        return self.values * self.value_dim

    @property
    def channels(self) -> int:
        return 2 * self.key_width + self.value_width

    @property
    def qkvz_width(self) -> int:
        return self.channels + self.value_width

    @property
    def cell_floats(self) -> int:
        """The size of the states and the convolution's tail on the C core. No backend takes more."""
        states = self.values * self.key_dim * _in_whole_strips(self.value_dim)
        return states + _in_whole_strips((CONV_TAPS - 1) * self.channels)


class Recur(Protocol[V]):
    def __call__(self, qkvz: V, strengths: V, cells: V, taps: V, decay: V, norm: V, /) -> V:
        """Takes each span's state through its rows, saves it as the span says, and gives [rows, value_width].

        A row of `strengths` is b and then a, for each value head. The last three are constants: `taps` is
        [CONV_TAPS, channels] with the oldest row's first, and `decay` is each head's rate and then its bias.
        A token multiplies the state by exp(rate * softplus(a + bias)), and writes with strength sigmoid(b).
        Cells that `Batch.check_cells` refuses are a ValueError.
        """


class Segment(NamedTuple):
    """Rows of one sequence that take its state from one cell to another, or to the same."""

    first_row: int
    rows: int  # none, if two cells are saved at one position
    source: int
    target: int


def segments_of(batch: Batch) -> list[list[Segment]]:
    """Cuts each span at its saves."""
    by_span = []
    row = 0
    for span in batch.spans:
        segments = []
        position = span.position
        source = span.source_cell if position else ZEROS
        for save in span.saves:
            segments.append(Segment(row, save.position - position, source, save.cell))
            row += save.position - position
            position = save.position
            source = save.cell
        by_span.append(segments)
    return by_span


def _in_whole_strips(floats: int) -> int:
    return floats + -floats % STATE_COLUMNS
