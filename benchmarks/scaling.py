"""A request's time and memory at the usual size of each input, and at ten times that. It runs on Linux.

Time is the median of requests whose prompts the prefix cache holds, so that attention's own square law stays out
of it. Resident memory is the growth of a new node's peak, with its sandboxes', over its first such request. Free
heap hides most of a small request there, so Python's allocations from the body to the tokens are traced too.
"""

import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from statistics import median

import psutil

from benchmarks.tiny import tiny_with_real_tokenizer
from cluster.api.body import parse
from cluster.api.openai.bodies import ChatBody, CompletionBody
from cluster.entry.prompts import prepare
from cluster.models.folder import Folder
from cluster.text.language import Language
from engines.select import open_model
from tests.support import forked
from tests.support.cluster import Cluster, Node
from tests.support.costly import CHAT, HELLO, encoded

REPEATS = 15
CONTEXT = 32768


def messages(count: int) -> dict:
    roles = ("user", "assistant")
    text = "Message {} of a long conversation, which says a few ordinary things."
    return {
        "messages": [{"role": roles[(count - n - 1) % 2], "content": text.format(n)} for n in range(count)]
    }


def tools(count: int) -> dict:
    def tool(n: int) -> dict:
        properties = {f"path_{n}": {"type": "string"}, "lines": {"type": "integer"}}
        parameters = {"type": "object", "properties": properties, "required": [f"path_{n}"]}
        return {"name": f"tool_{n}", "description": "Reads a file.", "parameters": parameters}

    return {"messages": HELLO, "tools": [{"type": "function", "function": tool(n)} for n in range(count)]}


INPUTS: dict[str, tuple[int, Callable[[int], dict]]] = {
    "messages": (100, messages),
    "tools": (30, tools),
    "tools, one of them required": (30, lambda count: tools(count) | {"tool_choice": "required"}),
    "biases": (
        300,
        lambda count: {"messages": HELLO, "logit_bias": dict.fromkeys(range(100, 100 + count), 0.1)},
    ),
    "stop strings": (
        3,
        lambda count: {"messages": HELLO, "stop": [f"e{n} never said" for n in range(count)]},
    ),
    "prompts in a batch": (16, lambda count: {"prompt": [f"Prompt {n} of a batch" for n in range(count)]}),
}


def seconds_for(node: Node, body: dict) -> float:
    path = "/v1/completions" if "prompt" in body else CHAT
    start = time.perf_counter()
    status, reply = node.call(path, body | {"max_tokens": 16, "temperature": 0, "ignore_eos": True})
    assert status == 200, reply
    return time.perf_counter() - start


def peak_kib(folders: list[Path]) -> int:
    lines = (line for folder in folders for line in (folder / "status").read_text().splitlines())
    return sum(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


def measure(folder: Path, model: Path, make: Callable[[int], dict], count: int) -> tuple[float, int]:
    with Cluster(folder, show_logs=False) as cluster:
        node = cluster.start("a", "--model", str(model), "--memory", "1G", "--draft", "off")
        node.wait_ready(1)
        for _ in range(3):
            seconds_for(node, make(1))
        process = psutil.Process(node.process.pid)
        folders = [Path("/proc", str(each.pid)) for each in [process, *process.children()]]
        for each in folders:
            (each / "clear_refs").write_text("5")  # resets the peak
        before = peak_kib(folders)
        seconds_for(node, make(count))
        growth = peak_kib(folders) - before
        return median(seconds_for(node, make(count)) for _ in range(REPEATS)), growth


def traced_kib(language: Language, body: dict) -> int:
    data = encoded(body)
    tracemalloc.start()
    request = parse(data, CompletionBody if "prompt" in body else ChatBody).request()
    prepare(request, language, CONTEXT, answered=True)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak >> 10


def main() -> None:
    forked.prepare()
    print("| Input | Usual size | Time | At ten times | Resident | At ten times | Traced | At ten times |")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = tiny_with_real_tokenizer(folder / "tiny", CONTEXT, layers=1)
        language = Language.open("tiny", open_model("tiny", Folder(model)), "")
        for label, (count, make) in INPUTS.items():
            seconds, kib = measure(folder, model, make, count)
            more_seconds, more_kib = measure(folder, model, make, 10 * count)
            traced = [
                traced_kib(language, make(size)) for size in (1, count, 10 * count)
            ]  # the first warms up
            print(
                f"| {label} | {count} | {seconds * 1000:.0f} ms | {more_seconds * 1000:.0f} ms "
                f"| {kib / 1024:.1f} MiB | {more_kib / 1024:.1f} MiB | {traced[1]} KiB | {traced[2]} KiB |",
                flush=True,
            )


if __name__ == "__main__":
    main()
