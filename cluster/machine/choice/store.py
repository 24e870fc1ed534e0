"""Remembers the outcomes of trials in the home's cache, so that only a first start pays for them."""

import hashlib
import json
import logging
import math
import os
import platform
import re
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from cluster import __version__
from cluster.config.storage import read_record, write_record
from cluster.machine.choice.child import Outcome
from cluster.machine.gpus import driver_facts, file_stamp
from cluster.protocol.errors import SetupError
from engines.backends.devices import TORCH_VERSION, backend_sources, cpu_kernels
from engines.backends.interface import Accelerator, Measurement
from engines.backends.libraries import Library

log = logging.getLogger(__name__)

FORMAT = 1
# These choose devices, drivers and kernels.
_VARIABLES = re.compile(
    r"(GGML|LLAMA_CPP|MLX|CUDA|NVIDIA|HIP|HSA|ROCR|VK|RADV|MESA|PYTORCH)_\w+|LD_LIBRARY_PATH"
)


def trial_key(library: Library, device: str, accelerator: Accelerator | None, threads: int) -> str:
    """Returns a digest of all that could change a trial's outcome."""
    facts: list[object] = [__version__, TORCH_VERSION, platform.machine(), library.backend_class, device]
    facts += map(file_stamp, [*library.native_files(), *backend_sources()])
    facts += driver_facts()
    facts += sorted(item for item in os.environ.items() if _VARIABLES.fullmatch(item[0]))
    if accelerator:
        facts += [accelerator.description, accelerator.uuid, accelerator.pci_address, accelerator.total]
    else:
        facts += [platform.node(), cpu_kernels(), threads]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


class TrialStore:
    """A file that can't be read or written costs only the time of another trial."""

    def __init__(self, cache: Path) -> None:
        self._path = cache / f"trials-{FORMAT}.json"

    def get(self, key: str) -> Outcome | None:
        record = self._unexpired().get(key)
        if record is None:
            return None
        try:
            if record["speed"] is None:
                return Outcome(fault=str(record["fault"]), wrong=bool(record["wrong"]))
            figures = record["speed"]
            speed = Measurement(
                q4=float(figures["q4"]),
                q8=float(figures["q8"]),
                dense=float(figures["dense"]),
                prompt=float(figures["prompt"]),
                layer_seconds=float(figures["layer_seconds"]),
            )
        except (KeyError, TypeError, ValueError):
            return None
        return Outcome(speed) if 0 < speed.q4 < math.inf and 0 < speed.prompt < math.inf else None

    def put(self, key: str, title: str, outcome: Outcome, seconds: float) -> None:
        """Remembers the outcome for so many seconds. `title` is only for a person who reads the file."""
        record = {"of": title, "until": time.time() + seconds, **asdict(outcome)}
        try:
            write_record(self._path, FORMAT, trials=self._unexpired() | {key: record})
        except OSError as error:
            log.warning("Can't remember the check of %s: %s", title, error)

    def _unexpired(self) -> dict[str, Any]:
        try:
            stored = read_record(self._path, FORMAT, trials=dict)
            trials = stored["trials"] if stored else {}
            return {key: record for key, record in trials.items() if record["until"] > time.time()}
        except (SetupError, OSError, KeyError, TypeError):
            return {}
