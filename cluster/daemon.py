"""Wires a node together, and runs it."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from aiohttp import web

from cluster import __version__
from cluster.api.app import build_app
from cluster.api.guard import Guard
from cluster.errors import SetupError
from cluster.hardware import open_workers
from cluster.home import Home
from cluster.limits import usable_cores
from cluster.models.library import Library
from cluster.peers.addresses import join, own_hosts
from cluster.peers.discovery import Discovery
from cluster.peers.mesh import Mesh
from cluster.peers.roster import Roster
from cluster.peers.service import Service
from cluster.peers.transport import Transport
from cluster.peers.trust import Trust
from cluster.pipeline.coordinator import Coordinator
from cluster.pipeline.entry import Entry
from cluster.pipeline.host import Host
from cluster.pipeline.stock import Stockroom
from cluster.pipeline.worker import Worker
from cluster.ports import bind, http_socket
from cluster.settings import HTTP_PORT, PEER_PORT, Settings
from topology.state import Model, NodeState


@dataclass(frozen=True)
class Started:
    """What the user should know once the node serves."""

    name: str
    url: str
    peer_addresses: tuple[str, ...]
    workers: Sequence[Worker]
    new_key: str | None


async def serve(settings: Settings, on_started: Callable[[Started], None]) -> None:
    """Runs until it is cancelled."""
    home = Home.at(settings.home)
    library = Library(home.cache)
    workers = open_workers(settings, settings.threads or usable_cores())
    models = await asyncio.to_thread(_describe_models, library, settings)

    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(
            bind("--port", settings.port, HTTP_PORT, lambda p: http_socket(settings.host, p))
        )
        with home.key(settings.key) as (key, key_is_new):
            trust = Trust(key)
            transport = Transport(trust.certificates())
            server = transport.server()
            peer_port = bind(
                "--peer-port",
                settings.peer_port,
                PEER_PORT,
                lambda p: transport.listen(server, join(settings.host or "::", p)),
            )
        addresses = tuple(join(address, peer_port) for address in own_hosts(settings.host))
        node, number = stack.enter_context(home.identity())
        name = settings.name or socket.gethostname() + (f"-{number + 1}" if number else "")

        # Entered before the servers, so that they stop first and add no task to a closed group.
        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        roster = Roster(node, name)
        mesh = Mesh(roster, transport, tasks)
        host = Host(workers, library, roster, tasks)
        coordinator, stockroom = Coordinator(roster), Stockroom(library, roster)

        def describe(state: NodeState) -> NodeState:
            return replace(
                state,
                version=__version__,
                addresses=addresses,
                devices=host.devices(),
                holdings=host.holdings(),
                failures=host.failures(),
                stock=tuple(stockroom.stock.values()),
                unplaced=coordinator.unplaced(),
            )

        roster.open(host, describe)
        Service(host, roster, mesh).add_to(server)
        await server.start()
        stack.push_async_callback(server.stop, None)

        guard = Guard(settings.api_key or trust.api_token, always=settings.api_key is not None)
        # With `handler_cancellation`, a client that hangs up cancels its handler, and so its sequences.
        runner = web.AppRunner(
            build_app(Entry(roster, library), roster, guard),
            handler_cancellation=True,
            access_log=None,
            shutdown_timeout=0.5,
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        stack.callback(host.close)  # so that open streams end with an error, while they still can

        tasks.create_task(roster.ask_for(models))
        tasks.create_task(coordinator.run())
        tasks.create_task(stockroom.run())
        for peer in settings.peers:
            tasks.create_task(mesh.seek(*peer))
        if settings.mdns:
            discovery = Discovery(
                node, roster.incarnation, trust.fingerprint, settings.host, peer_port, mesh.suggest
            )
            tasks.create_task(discovery.run())
        await web.SockSite(runner, listener, backlog=1024).start()

        url = f"http://{join(settings.host or '127.0.0.1', listener.getsockname()[1])}"
        on_started(Started(name, url, addresses, workers, key if key_is_new else None))
        await asyncio.Future()


def _describe_models(library: Library, settings: Settings) -> list[Model]:
    models: dict[str, Model] = {}
    for rank, text in enumerate(settings.models):
        model = library.describe(text, settings.context or 0, settings.placement, rank)
        if models.setdefault(model.name, model) is not model:
            raise SetupError(f"--model names {model.name} twice; a cluster serves a model at one precision")
    return list(models.values())
