"""A model's sizes, as the planner takes them."""

from engines.precision import AS_STORED, Precision, StoragePrecision
from engines.select import Opened
from topology.placement import CPU_FRAME_TOKENS, GPU_FRAME_TOKENS
from topology.state import Cost


def costs_of(opened: Opened) -> tuple[Cost, ...]:
    choices: list[StoragePrecision] = [*Precision, AS_STORED] if opened.is_gguf else [*Precision]
    return tuple(
        Cost(str(choice), backend, **vars(size))
        for choice in choices
        for backend, rows in (("core", CPU_FRAME_TOKENS), ("torch", GPU_FRAME_TOKENS))
        for size in [opened.engine.footprint(choice, rows, backend == "core")]
    )
