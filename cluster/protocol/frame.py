"""What travels round the ring."""

from dataclasses import dataclass

from torch import Tensor

from engines.batch import Batch
from topology.state import PlanId


@dataclass(frozen=True, eq=False)
class Frame:
    plan: PlanId
    number: int  # frames are run, and return, in this order
    batch: Batch  # empty in the first frame, whose return shows that every stage has loaded
    hidden: Tensor | None = None  # on the CPU
    seconds: float = 0  # that the stages after the head have computed on it
    error: str = ""  # once a stage has raised, the others only pass the frame on
