"""`ringlet load`"""

import threading
from concurrent.futures import Future
from typing import Annotated, Literal

import typer
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn

from cluster.cli.client import DEFAULT_URL, Client, Json
from cluster.cli.options import TokenFlag, UrlFlag, flag, typer_option
from cluster.cli.table import print_table
from cluster.cli.terminal import plain
from cluster.config.parsers import parse_replicas
from cluster.config.paths import typed_path
from cluster.config.settings import FLAGS
from cluster.models.names import split_precision
from topology.sizes import show_bytes

POLL_SECONDS = 0.25


def load(
    name: Annotated[
        str, typer.Argument(help="org/repo, org/repo:Q4_K_M, a folder or a .gguf, with :q4 and so on.")
    ],
    context: Annotated[int | None, flag("context", "The longest sequence.", min=2, metavar="N")] = None,
    kv: Annotated[Literal["f16", "q8"] | None, typer_option(FLAGS["kv"])] = None,
    split: Annotated[Literal["auto", "layers", "tensors"] | None, typer_option(FLAGS["split"])] = None,
    draft: Annotated[
        str | None,
        flag("draft", "Where draft tokens come from: ngram, off, or a small model.", metavar="NAME"),
    ] = None,
    replicas: Annotated[str | None, typer_option(FLAGS["replicas"])] = None,
    dry_run: Annotated[
        bool, flag("dry-run", "Show what each precision would take and give, and load nothing.")
    ] = False,
    url: UrlFlag = DEFAULT_URL,
    api_key: TokenFlag = None,
) -> None:
    """Load a model onto the cluster. A path is one on the machine of the node at --url."""
    client = Client(url, api_key)
    body: Json = {"model": absolute(name), "context": context, "dry_run": dry_run}
    if kv:
        body["kv"] = kv
    if split:
        body["split"] = split
    if replicas:
        body["replicas"] = parse_replicas(replicas)
    if draft:
        body["draft"] = draft if draft in ("ngram", "off") else absolute(draft)
    if dry_run:
        reply = client.post("/cluster/load", body)
        print(plain(reply["model"]))
        headings = ("Precision", "Context", "Memory", "Download", "Disk", "Tokens/s", "Placement")
        print_table(headings, map(_row, reply["options"]))
        return
    loaded = load_with_progress(client, body)
    model = f"{loaded['model']}:{loaded['precision']}"
    print(plain(f"{model} is ready: {loaded['reason']}, context {loaded['context']}."))


def absolute(name: str) -> str:
    """Makes a path absolute, since the daemon has another working folder."""
    bare, precision = split_precision(name)
    path = typed_path(bare)
    if not (bare and path.exists()):
        return name
    return f"{path.absolute()}:{precision}".rstrip(":")


def load_with_progress(client: Client, body: Json) -> Json:
    answer: Future[Json] = Future()

    def ask() -> None:
        try:
            answer.set_result(client.post("/cluster/load", body))
        except Exception as error:
            answer.set_exception(error)

    asking = threading.Thread(target=ask, daemon=True)  # Ctrl-C leaves at once; the cluster goes on loading
    asking.start()
    bars: dict[str, TaskID] = {}
    with Progress(
        TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    ) as progress:
        while asking.is_alive():
            for label, share in _loaded_shares(client.status()).items():
                if label not in bars:
                    bars[label] = progress.add_task(label, total=1)
                progress.update(bars[label], completed=share)
            asking.join(POLL_SECONDS)
        if not answer.exception():
            for bar in bars.values():
                progress.update(bar, completed=1)
    return answer.result()


def _loaded_shares(state: Json) -> dict[str, float]:
    """Returns how far each loading stage has come, by the label of its bar."""
    shares = {}
    for deployment in state["deployments"]:
        if deployment["state"] == "loading":
            for stage in deployment["stages"]:
                label = f"{stage['node']} {stage['device']}, layers {stage['start']}-{stage['end'] - 1}"
                shares[plain(label)] = stage["loaded"]
    return shares


def _row(option: Json) -> list[object]:
    placement = ", ".join(f"{s['node']} {s['device']} {s['start']}-{s['end'] - 1}" for s in option["stages"])
    placement = placement or f"does not fit in {show_bytes(option['available'])}"
    if option["offloaded"]:
        placement += ", experts on disk"
    if option["unloads"]:
        placement += f", in place of {', '.join(option['unloads'])}"
    sizes = (show_bytes(option[key]) for key in ("memory", "download_bytes", "disk_bytes"))
    predicted = option["predicted_tokens_per_second"]
    speed = f"{predicted:.1f}" if predicted else "-"
    return [option["precision"], option["context"], *sizes, speed, placement]
