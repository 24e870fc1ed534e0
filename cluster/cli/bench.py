"""`ringlet bench`"""

import json
import statistics
import time
from collections.abc import Callable
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from cluster.cli.client import DEFAULT_URL, Client, Json
from cluster.cli.options import JsonFlag, TokenFlag, UrlFlag, flag
from cluster.cli.terminal import plain
from cluster.cli.timing import Timing, fresh_prompt, throughput, time_answer
from cluster.protocol.errors import SetupError

SHORT_PROMPT = 8
# An answer to random tokens soon loops, and drafting a loop would flatter the figures.
NO_REPEATS = {"repetition_penalty": 10}
REPORT_SECONDS = 1.2  # a stage's counters reach every node within a heartbeat


def bench(
    model: Annotated[
        str,
        typer.Option(
            "--model", metavar="NAME", help="A model, an adapter or an alias.", show_default="the default"
        ),
    ] = "",
    prompt_tokens: Annotated[
        int, flag("prompt-tokens", "Length of the long prompt.", min=1, metavar="N")
    ] = 512,
    tokens: Annotated[int, flag("tokens", "Length of each answer.", min=2, metavar="N")] = 64,
    streams: Annotated[
        int, flag("streams", "Answers at once, for throughput.", min=1, max=256, metavar="N")
    ] = 8,
    runs: Annotated[int, flag("runs", "Each figure is the median of this many.", min=1, metavar="N")] = 3,
    as_json: JsonFlag = False,
    url: UrlFlag = DEFAULT_URL,
    api_key: TokenFlag = None,
) -> None:
    """Measure a running cluster, and how busy each stage is."""
    client = Client(url, api_key)
    time_answer(client, fresh_prompt(SHORT_PROMPT), 2, model=model)  # waits for the load, and warms it

    def answer(prompt: int, length: int) -> Timing:
        return time_answer(client, fresh_prompt(prompt), length, model=model, **NO_REPEATS)

    def together() -> float:
        prompts = [fresh_prompt(SHORT_PROMPT) for _ in range(streams)]
        return throughput(client, prompts, tokens, model=model, **NO_REPEATS)

    tests: dict[str, tuple[str, str, Callable[[], float]]] = {
        "first_token": ("First token", "ms", lambda: 1000 * answer(SHORT_PROMPT, 1).first_token_seconds),
        "decode": ("Decode", "tokens/s", lambda: answer(SHORT_PROMPT, tokens).decode_speed),
        "prompt": (f"Prompt of {prompt_tokens}", "tokens/s", lambda: answer(prompt_tokens, 1).prompt_speed),
        "throughput": (f"{streams} streams", "tokens/s", together),
    }
    base = _base(client, model) if model else ""
    results = {}
    before = _deployment(client, base)
    with Console(stderr=True).status("Measuring") as spinner:
        for name, (label, unit, test) in tests.items():
            spinner.update(f"Measuring: {label.lower()}")
            start = time.perf_counter()
            value = statistics.median(test() for _ in range(runs))
            seconds = time.perf_counter() - start
            after = _deployment(client, base)
            if after.get("plan") != before.get("plan"):
                raise SetupError("the model was placed again during the benchmark; run it once more")
            pairs = zip(before["stages"], after["stages"], strict=True)
            busy = [(new["busy_seconds"] - old["busy_seconds"]) / seconds for old, new in pairs]
            results[name] = {"label": label, "value": value, "unit": unit, "busy": busy}
            before = after

    stages = [f"{stage['node']} {stage['device']}" for stage in before["stages"]]
    if as_json:
        report = {"model": before["model"], "precision": before["precision"], "stages": stages, **results}
        print(json.dumps(report, indent=2))
    else:
        print(plain(f"{before['model']}:{before['precision']}"))
        Console().print(_table(stages, list(results.values())))


def _base(client: Client, name: str) -> str:
    for _ in range(2):  # an alias may stand for an adapter, which has a base
        card = client.model_card(name)
        name = card["parent"] or card["id"]
    return name


def _deployment(client: Client, model: str) -> Json:
    time.sleep(REPORT_SECONDS)
    for deployment in client.status()["deployments"]:
        if model in ("", deployment["model"]):
            return dict(deployment)
    raise SetupError(f"{model} is no longer loaded")


def _table(stages: list[str], results: list[Json]) -> Table:
    table = Table("", box=None, pad_edge=False)
    for heading in ("", *(f"{plain(stage)} busy" for stage in stages)):
        table.add_column(Text(heading), justify="right")
    for result in results:
        table.add_row(
            result["label"],
            f"{result['value']:.1f} {result['unit']:8}",
            *(f"{b:.0%}" for b in result["busy"]),
        )
    return table
