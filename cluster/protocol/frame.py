"""What travels round the ring."""

from dataclasses import dataclass
from typing import NamedTuple

from engines.batch import ImageRows, Mix, Save
from engines.buffers import HiddenStates
from engines.kv_pools import StateKind
from topology.state import PlanId


class FrameSpan(NamedTuple):
    """An `engines.batch.Span` that lists only some pages. Each stage remembers the slot's earlier ones."""

    slot: int
    position: int
    rows: int
    first_page: int  # where `pages` begin in the slot's page table
    pages: tuple[int, ...]  # up to the page that holds the last row
    logit_rows: int
    prompt: int = 0
    length: int = 0
    mix: Mix = ()
    window_pages: tuple[
        int, ...
    ] = ()  # the last of windowed layers' table, up to the page that holds the last row
    source_cell: int = 0
    saves: tuple[Save, ...] = ()
    places: tuple[int, ...] = ()
    bidirectional: int = 0

    @property
    def end(self) -> int:
        return self.position + self.rows


class Transfer(NamedTuple):
    """A page or cell that each stage copies to or from its store of lasting KV, before it runs the frame."""

    pool: StateKind
    page: int
    key: bytes


@dataclass(frozen=True, eq=False, slots=True)
class Frame:
    """One batch. Frame 0 is empty: its return shows that every stage has loaded."""

    plan: PlanId
    number: int  # frames are run, and return, in this order
    spans: tuple[FrameSpan, ...] = ()  # the last stage drops them, since the head knows what it sent
    hidden: HiddenStates | None = None
    seconds: float = 0  # the compute time of the stages after the head
    error: str = ""  # once a stage has raised, the others only pass the frame on
    kv_from: str = ""  # in frame 0: the earlier plan whose KV every stage so far still holds
    kept_pages: bytes = (
        b""  # in frame 0: the longest list of pages that a stage so far has from earlier plans
    )
    to_store: tuple[Transfer, ...] = ()
    to_load: tuple[Transfer, ...] = ()  # only in a frame without spans
    not_loaded: tuple[int, ...] = ()  # the places in `to_load` of those that some stage so far has lacked
    images: ImageRows | None = None  # as far as later layers need them
