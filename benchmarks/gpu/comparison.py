"""Writes one model's file, and has each program time it in turn."""

import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks import random_ggufs
from benchmarks.gpu.checks import Checked
from benchmarks.gpu.deadline import Deadline
from benchmarks.gpu.models import RandomModel, choose_layers
from benchmarks.gpu.ours import time_ringlet
from benchmarks.gpu.report import model_section
from benchmarks.gpu.theirs import time_llama_cpp
from topology.sizes import show_bytes

WRITING_SHARE = 0.4
OUR_SHARE = 0.75  # of what is then left, beside llama.cpp, which has nothing to convert


def compare(
    model: RandomModel, targets: Sequence[Checked], binaries: Path | None, folder: Path, deadline: Deadline
) -> str:
    """Returns the model's section of the report. The first target sets the size, and the others get spare time."""
    best, *others = targets
    layers, limit = choose_layers(model, best, deadline.left, shutil.disk_usage(folder).free)
    title = f"{model.name}'s shapes as Q4_K_M, {layers} of {model.all_layers} layers"
    print(f"Timing {title}", file=sys.stderr)
    if limit:
        title += f" (limited by {limit})"
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as temporary:
        gguf = Path(temporary) / f"{model.name}.gguf"
        home = Path(temporary) / "home"
        try:
            random_ggufs.write(model.shapes(layers), gguf, WRITING_SHARE * deadline.left)
        except OSError as error:
            return f"## {title}\n\nIts file could not be written: {error}"
        ours = [time_ringlet(gguf, home, best, deadline.share(OUR_SHARE) if binaries else deadline)]
        theirs = time_llama_cpp(binaries, gguf, best.device, deadline) if binaries else None
        ours += [time_ringlet(gguf, home, other, deadline) for other in others]
        return model_section(f"{title}, {show_bytes(gguf.stat().st_size)}", ours, theirs)
