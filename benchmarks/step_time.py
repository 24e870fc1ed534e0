"""The host's time for one decode step of a 36-layer model, on each backend.

The model is so narrow that its arithmetic takes next to nothing. docs/performance.md has the method.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median
from unittest import mock

from benchmarks.families import print_heading, table_row
from engines.backends.devices import canonical_name, cpu_kernels, open_backend
from engines.backends.interface import Backend
from engines.backends.libraries import LIBRARIES
from engines.backends.sizes import CORE
from engines.batch import Batch, pages_for
from engines.precision import Precision
from tests.support.models import VOCAB, tiny_llama
from tests.support.shards import Model, span

LAYERS = 36
NARROW = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
PROMPT = 8
WARM_UP = 4  # steps


def step_seconds(model: Model, backend: Backend, steps: int) -> tuple[float, float]:
    """Returns the medians of a step's whole time, and of its time outside the backend's downloads."""
    kind = type(backend.ops)
    downloading = 0.0
    depth = 0

    def timed(method):
        def call(*arguments):
            nonlocal downloading, depth
            start = time.perf_counter()
            depth += 1
            result = method(*arguments)
            depth -= 1
            if not depth:  # one kind of download may call the other
                downloading += time.perf_counter() - start
            return result

        return call

    end = PROMPT + WARM_UP + steps
    pages = range(pages_for(end))
    [shard] = model.ring(backend, pages=len(pages))
    shard.forward([1] * PROMPT, Batch((span(0, PROMPT, pages, wanted=1),)))
    wholes = []
    outsides = []
    with mock.patch.multiple(
        kind, download=timed(kind.download), download_floats=timed(kind.download_floats)
    ):
        for position in range(PROMPT, end):
            batch = Batch((span(position, 1, pages),))
            downloading = 0.0
            start = time.perf_counter()
            shard.logits(shard.forward([position % VOCAB], batch))
            wholes.append(time.perf_counter() - start)
            outsides.append(wholes[-1] - downloading)
    return median(wholes[WARM_UP:]), median(outsides[WARM_UP:])


def main() -> None:
    installed = [CORE] if cpu_kernels() else []
    installed += [name for name, library in LIBRARIES.items() if library.folder()]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", choices=installed, default=installed)
    parser.add_argument("--device", type=canonical_name, default="cpu")
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = Model(tiny_llama(Path(folder), num_hidden_layers=LAYERS, **NARROW), Precision.Q8)
        print_heading(f"Backend on {arguments.device}", "Whole step, ms", "Outside its downloads, ms")
        for name in arguments.backends:
            if arguments.device in (["cpu"] if name == CORE else LIBRARIES[name].load().devices()):
                seconds = step_seconds(
                    model, open_backend(arguments.device, 1, backend=name), arguments.steps
                )
                print(table_row(name, *(f"{1000 * each:.2f}" for each in seconds)), flush=True)


if __name__ == "__main__":
    main()
