"""Wires a node together, and runs it."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from aiohttp import web

from cluster import __version__
from cluster.adapters.loader import AdapterLoader
from cluster.adapters.store import AdapterStore
from cluster.api.app import build_app, running
from cluster.api.auth import Auth
from cluster.api.node.adapters import Adapters
from cluster.api.node.dashboard import Dashboard
from cluster.api.node.metrics import Metrics
from cluster.api.node.models import Models
from cluster.api.node.status import Status
from cluster.config.home import Home
from cluster.config.settings import HTTP_PORT, PEER_PORT, Settings
from cluster.control.adapter_registry import AdapterRegistry
from cluster.control.catalog_store import CatalogStore
from cluster.control.coordinator import Coordinator
from cluster.control.prefetcher import LayerPrefetcher
from cluster.entry.dispatcher import Dispatcher
from cluster.entry.embedding import Embedder
from cluster.entry.entry_node import EntryNode
from cluster.entry.routing.router import Router
from cluster.machine.hardware import open_workers
from cluster.machine.health import Machine
from cluster.machine.limits import usable_cores
from cluster.machine.speed import SpeedMonitor
from cluster.machine.worker import Worker
from cluster.models.repository import ModelRepository
from cluster.peers.addresses import OwnAddresses, join
from cluster.peers.discovery import Discovery
from cluster.peers.mesh import Mesh
from cluster.peers.ports import bind, http_socket
from cluster.peers.problems import Problems
from cluster.peers.roster import Roster
from cluster.peers.service import Service
from cluster.peers.transfer import PeerFileClient, PeerFileServer
from cluster.peers.transport import Transport
from cluster.peers.trust import Trust
from cluster.protocol.errors import SetupError
from cluster.ring.local_node import LocalNode
from topology.state import Alias, Model, NodeState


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
    file_client = PeerFileClient()
    repository = ModelRepository(home.cache, file_client)
    adapter_store = AdapterStore(home.cache, repository, file_client)
    workers = open_workers(settings, settings.threads or usable_cores())
    monitors = [SpeedMonitor(worker) for worker in workers]
    for monitor in monitors:
        await monitor.read()

    async with contextlib.AsyncExitStack() as stack:
        node, number = stack.enter_context(home.identity())
        catalog_store = CatalogStore(home.data / f"models/{number}.json")
        register = AdapterRegistry(home.data / f"adapters/{number}.json", settings, adapter_store)
        asked = await repository.run(_describe_models, repository, settings, catalog_store.stored)
        await adapter_store.run(register.describe, asked)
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

        # Entered before the servers, so that they stop first and add no task to a closed group.
        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        name = settings.name or socket.gethostname() + (f"-{number + 1}" if number else "")
        roster = Roster(node, name, renamable=not settings.name)
        own = OwnAddresses(settings.host, peer_port)
        problems = Problems()
        mesh = Mesh(roster, transport, problems, tasks)
        discovery = Discovery(roster, trust.fingerprint, own, mesh, problems)
        coordinator = Coordinator(roster, catalog_store.last_plans)
        dispatcher = Dispatcher(roster)
        adapter_loader = AdapterLoader(roster, adapter_store, dispatcher.leases)
        host = LocalNode(workers, repository, roster, adapter_loader, tasks)
        prefetcher = LayerPrefetcher(repository, roster, host.note_failure)
        machine = Machine(settings.devices, home.cache)

        def describe(state: NodeState) -> NodeState:
            return replace(
                state,
                version=__version__,
                addresses=own.addresses,
                devices=adapter_loader.counted(host.devices()),
                deployments=host.deployments(),
                failures=host.failures(),
                stock=prefetcher.stock(),
                unplaced=coordinator.unplaced(),
                awaited=dispatcher.awaited(),
                leases=dispatcher.leases.claimed(),
                adapter_statuses=adapter_loader.adapter_statuses(),
                stored_adapters=adapter_loader.stored_adapters(),
                disk_free=machine.disk_free,
                warnings=(
                    *machine.warnings,
                    *prefetcher.warnings(),
                    *register.warnings(),
                    *adapter_loader.warnings(),
                    *discovery.warnings() * settings.mdns,
                ),
            )

        roster.open(host, describe)
        file_client.open(transport, roster.addresses)
        roster.catalog.add_aliases(Alias(*pair) for pair in settings.aliases)
        catalog_store.restore(roster, trust.fingerprint, asked)
        register.restore(roster.catalog, trust.fingerprint)
        Service(host, roster, mesh, PeerFileServer(repository, adapter_store, roster.catalog)).add_to(server)
        await server.start()

        embedder = Embedder(roster, repository, dispatcher)
        dashboard = Dashboard(roster)
        router = Router(roster, repository, embedder)
        entry = EntryNode(roster, repository, dispatcher, router)
        routes = [
            *Status(roster, problems, prefetcher.covered).routes(),
            *Models(roster, repository, dispatcher, settings.placement).routes(),
            *Adapters(roster, adapter_loader, dispatcher.leases).routes(),
            *Metrics(roster, dispatcher.meters.registry).routes(),
            *dashboard.routes(),
        ]
        token = settings.api_key or trust.api_token
        guard = Auth(token, settings.api_key is not None, settings.cors_origins)
        runner = await stack.enter_async_context(running(build_app(entry, embedder, roster, routes, guard)))
        # On the way out, last first: peers learn at once, and open streams end with an error while they can.
        stack.push_async_callback(server.stop, None)
        stack.callback(host.close)
        stack.callback(dispatcher.close)

        chores = [
            coordinator.run(),
            prefetcher.run(),
            catalog_store.run(roster, asked),
            catalog_store.tidy(roster, repository),
            register.follow_flags(roster),
            register.keep(roster),
            adapter_loader.stock(register.stored),
            own.watch(),
            machine.watch(),
            *(monitor.run(roster.nodes) for monitor in monitors),
            router.run(),
            dashboard.run(),
        ]
        chores += [file_client.watch(roster.changed), *(mesh.seek(*peer) for peer in settings.peers)]
        for chore in chores + ([discovery.run()] if settings.mdns else []):
            tasks.create_task(chore)
        await web.SockSite(runner, listener, backlog=1024).start()

        url = f"http://{join(settings.host or '127.0.0.1', listener.getsockname()[1])}"
        on_started(Started(roster.name, url, own.addresses, workers, key if key_is_new else None))
        await asyncio.Future()


def _describe_models(
    repository: ModelRepository, settings: Settings, remembered: dict[str, Model]
) -> list[Model]:
    models: dict[str, Model] = {}
    for rank, text in enumerate(settings.models):
        model = replace(
            repository.describe(text, settings.context or 0, settings.placement, remembered), rank=rank
        )
        if rank == 0:
            model = replace(model, ask=replace(model.ask, template=settings.chat_template))
        if settings.draft in ("ngram", "off") or (settings.draft and rank == 0):
            model = repository.with_draft(model, settings.draft, remembered)
        if models.setdefault(model.name, model) is not model:
            raise SetupError(f"--model names {model.name} twice; a cluster serves a model at one precision")
    return list(models.values())
