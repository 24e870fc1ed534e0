"""The host's time for one decode step of a 36-layer model, on each backend.

The model is so narrow that its arithmetic takes next to nothing. docs/performance.md has the method.
"""

import argparse
import importlib
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from statistics import median
from unittest import mock

from benchmarks.common import print_heading, table_row
from engines.backends.devices import canonical_name, cpu_kernels, open_backend
from engines.backends.ggml.library import library
from engines.backends.interface import Backend
from engines.backends.libraries import LIBRARIES
from engines.backends.sizes import CORE, GGML, MLX
from engines.batch import Batch, pages_for
from engines.precision import Precision
from tests.support.models import VOCAB, tiny_llama
from tests.support.shards import Model, span

LAYERS = 36
NARROW = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
PROMPT = 8
WARM_UP = 4  # steps


class Calls:
    """Counts and times the calls that hand a library its work."""

    def __init__(self) -> None:
        self.seconds = defaultdict[str, float](float)
        self.counts: Counter[str] = Counter()

    def watch(self, owner: object, name: str, kind: str) -> AbstractContextManager:
        return mock.patch.object(owner, name, self._timed(getattr(owner, name), kind))

    def watch_compiled(self) -> AbstractContextManager:
        """A function from `mx.compile` builds its graph again at each call, in C++."""
        mx = importlib.import_module("mlx.core")
        make = mx.compile
        return mock.patch.object(mx, "compile", lambda function: self._timed(make(function), "graphs"))

    def _timed(self, function: Callable, kind: str) -> Callable:
        def timed(*arguments):
            start = time.perf_counter()
            result = function(*arguments)
            self.seconds[kind] += time.perf_counter() - start
            self.counts[kind] += 1
            return result

        return timed


def watched(backend: str) -> list[tuple[object, str, str]]:
    """The other backends compute as they go, so their arithmetic can't be told from our Python."""
    if backend == GGML:
        ggml = library()
        copies = [(ggml, "backend_tensor_set", "copies"), (ggml, "backend_tensor_get", "copies")]
        return [(ggml, "backend_sched_graph_compute", "submissions"), *copies]
    if backend == MLX:
        mx = importlib.import_module("mlx.core")
        return [(mx, "eval", "submissions"), (mx, "async_eval", "submissions")]
    return []


def step_row(model: Model, backend: Backend, steps: int) -> str:
    end = PROMPT + WARM_UP + steps
    pages = range(pages_for(end))
    [shard] = model.ring(backend, pages=len(pages))
    shard.forward([1] * PROMPT, Batch((span(0, PROMPT, pages, wanted=1),)))
    calls = Calls()
    wholes = []
    own = []
    graphs = []
    with ExitStack() as stack:
        for target in watched(backend.name):
            stack.enter_context(calls.watch(*target))
        if backend.name == MLX:
            stack.enter_context(calls.watch_compiled())
        for position in range(PROMPT, end):
            batch = Batch((span(position, 1, pages),))
            calls.seconds.clear()
            calls.counts.clear()
            start = time.perf_counter()
            shard.logits(shard.forward([position % VOCAB], batch))
            wholes.append(1000 * (time.perf_counter() - start))
            own.append(wholes[-1] - 1000 * sum(calls.seconds.values()))
            graphs.append(1000 * calls.seconds["graphs"])
    python = f"{median(own[WARM_UP:]):.2f}" if calls.counts else ""
    graph = f"{median(graphs[WARM_UP:]):.2f}" if calls.counts["graphs"] else ""
    counts = (calls.counts[kind] or "" for kind in ("submissions", "copies"))
    return table_row(backend.name, f"{median(wholes[WARM_UP:]):.2f}", python, graph, *counts)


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
        columns = ("Whole step, ms", "Our Python, ms", "MLX's graph, ms", "Submissions", "Copies")
        print_heading(f"Backend on {arguments.device}", *columns)
        for name in arguments.backends:
            if arguments.device in (["cpu"] if name == CORE else LIBRARIES[name].load().devices()):
                backend = open_backend(arguments.device, 1, backend=name)
                print(step_row(model, backend, arguments.steps), flush=True)


if __name__ == "__main__":
    main()
