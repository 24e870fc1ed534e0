"""`ringlet serve`"""

import contextlib
import os
import signal
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from cluster.cli.options import HomeFlag, flag
from cluster.cli.terminal import start_logging
from cluster.config.settings import HTTP_PORT, PEER_PORT, Settings


class Placement(StrEnum):
    AUTO = "auto"
    MEMORY = "memory"


Many = list[str] | None
PORT = {"min": 0, "max": 65535, "metavar": "N"}


def serve(
    invocation: typer.Context,
    model: Annotated[
        Many, flag("model", "org/repo, a folder or a .gguf, with :q4, :q8, :bf16 or :f32.", metavar="NAME")
    ] = None,
    key: Annotated[
        str | None, flag("key", "The cluster key. It is stored for next time.", metavar="KEY")
    ] = None,
    api_key: Annotated[
        str | None, flag("api-key", "A token that every HTTP caller must send.", metavar="KEY")
    ] = None,
    name: Annotated[
        str | None, flag("name", "Shown in status.", metavar="NAME", show_default="host name")
    ] = None,
    host: Annotated[
        str | None,
        flag("host", "The one address for HTTP, gRPC and mDNS.", metavar="ADDR", show_default="all"),
    ] = None,
    port: Annotated[int | None, flag("port", "For HTTP.", show_default=str(HTTP_PORT), **PORT)] = None,
    peer_port: Annotated[
        int | None, flag("peer-port", "For gRPC.", show_default=str(PEER_PORT), **PORT)
    ] = None,
    peer: Annotated[Many, flag("peer", "Another node's gRPC address.", metavar="HOST:PORT")] = None,
    no_mdns: Annotated[bool, flag("no-mdns", "Use no multicast.")] = False,
    memory: Annotated[
        Many, flag("memory", "Each device's budget: 8G, 60%, or cuda:0=10G.", metavar="SIZE")
    ] = None,
    device: Annotated[
        Many, flag("device", "cpu, cuda:N or mps.", metavar="DEV", show_default="GPUs first")
    ] = None,
    threads: Annotated[
        int | None,
        flag("threads", "For the CPU.", min=1, max=1024, metavar="N", show_default="physical cores"),
    ] = None,
    kernels: Annotated[
        str, flag("kernels", "For the CPU: avx512, avx2, neon, portable or torch.", metavar="KIND")
    ] = "auto",
    placement: Annotated[Placement, flag("placement", "How this node's models are split.")] = Placement.AUTO,
    context: Annotated[
        int | None, flag("context", "The longest sequence.", min=2, max=2**31, metavar="N")
    ] = None,
    draft: Annotated[
        str | None,
        flag(
            "draft",
            "Where guesses come from: ngram, off, or a small model for the first --model.",
            metavar="NAME",
            show_default="ngram",
        ),
    ] = None,
    adapter: Annotated[
        Many, flag("adapter", "A LoRA adapter of the default model.", metavar="NAME=SOURCE")
    ] = None,
    experts: Annotated[
        Path | None, flag("experts", "Adapters, and how to route to them.", metavar="FILE")
    ] = None,
    alias: Annotated[
        Many, flag("alias", "A name that clients send for a model.", metavar="NAME=MODEL")
    ] = None,
    chat_template: Annotated[
        Path | None, flag("chat-template", "A Jinja template for the first --model.", metavar="FILE")
    ] = None,
    cors_origin: Annotated[
        Many, flag("cors-origin", "A site whose pages may call the API.", metavar="URL")
    ] = None,
    home: HomeFlag = None,
) -> None:
    """Run a node. --model, --peer, --memory and --device may be repeated."""
    from cluster.config.flags import settings_from

    _run(settings_from(invocation.params))


def _run(settings: Settings) -> None:
    # These libraries read their settings when they are imported.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    import asyncio
    import gc

    gc.disable()  # imports make no garbage, and looking for it takes a fifth of their time
    from cluster import daemon
    from cluster.cli.banner import banner

    gc.freeze()  # a collection that walks all of torch would stall a token
    gc.enable()
    start_logging()

    async def run() -> None:
        serving = daemon.serve(settings, lambda started: print(banner(started, settings), flush=True))
        loop = asyncio.get_running_loop()
        node = asyncio.create_task(serving)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(node.cancel))
        with contextlib.suppress(asyncio.CancelledError):
            await node
        # A thread may be deep in a download or a frame, and nothing that it does needs finishing.
        sys.stdout.flush()
        os._exit(0)

    asyncio.run(run())
