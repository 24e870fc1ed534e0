"""Wires a node together, and runs it."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from aiohttp import web

from cluster import __version__
from cluster.api.app import build_app, running
from cluster.api.guard import Guard
from cluster.api.node.adapters import Adapters
from cluster.api.node.dashboard import Dashboard
from cluster.api.node.metrics import Metrics
from cluster.api.node.models import Models
from cluster.api.node.status import Status
from cluster.errors import SetupError
from cluster.experts.register import Register
from cluster.experts.router import Router
from cluster.experts.shelf import Shelf
from cluster.experts.supply import Supplier
from cluster.home import Home
from cluster.machine.gauge import Gauge
from cluster.machine.hardware import open_workers
from cluster.machine.health import Machine
from cluster.machine.limits import usable_cores
from cluster.machine.worker import Worker
from cluster.models.keeper import Keeper
from cluster.models.library import Library
from cluster.peers.addresses import OwnAddresses, join
from cluster.peers.discovery import Discovery
from cluster.peers.mesh import Mesh
from cluster.peers.problems import Problems
from cluster.peers.roster import Roster
from cluster.peers.service import Service
from cluster.peers.transfer import Borrower, Lender
from cluster.peers.transport import Transport
from cluster.peers.trust import Trust
from cluster.pipeline.attempts import Attempts
from cluster.pipeline.coordinator import Coordinator
from cluster.pipeline.embedding import Embedder
from cluster.pipeline.entry import Entry
from cluster.pipeline.host import Host
from cluster.pipeline.stock import Stockroom
from cluster.ports import bind, http_socket
from cluster.settings import HTTP_PORT, PEER_PORT, Settings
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
    home, borrower = Home.at(settings.home), Borrower()
    library = Library(home.cache, borrower)
    shelf = Shelf(home.cache, library, borrower)
    workers = open_workers(settings, settings.threads or usable_cores())
    gauges = [Gauge(worker) for worker in workers]
    for gauge in gauges:
        await gauge.read()

    async with contextlib.AsyncExitStack() as stack:
        node, number = stack.enter_context(home.identity())
        keeper = Keeper(home.data / f"models/{number}.json")
        register = Register(home.data / f"adapters/{number}.json", settings, shelf)
        asked = await library.run(_describe_models, library, settings, keeper.stored)
        await shelf.run(register.describe, asked)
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
        own, problems = OwnAddresses(settings.host, peer_port), Problems()
        mesh = Mesh(roster, transport, problems, tasks)
        discovery = Discovery(roster, trust.fingerprint, own, mesh, problems)
        coordinator, attempts = Coordinator(roster, keeper.last_plans), Attempts(roster)
        supplier = Supplier(roster, shelf, attempts.claims)
        host = Host(workers, library, roster, supplier, tasks)
        stockroom = Stockroom(library, roster, host.note_failure)
        machine = Machine(settings.devices, home.cache)

        def describe(state: NodeState) -> NodeState:
            return replace(
                state,
                version=__version__,
                addresses=own.addresses,
                devices=supplier.counted(host.devices()),
                holdings=host.holdings(),
                failures=host.failures(),
                stock=stockroom.stock(),
                unplaced=coordinator.unplaced(),
                awaited=attempts.awaited(),
                claims=attempts.claims.claimed(),
                fittings=supplier.fittings(),
                shelved=supplier.shelved(),
                disk_free=machine.disk_free,
                warnings=(
                    *machine.warnings,
                    *stockroom.warnings(),
                    *register.warnings(),
                    *supplier.warnings(),
                    *discovery.warnings() * settings.mdns,
                ),
            )

        roster.open(host, describe)
        borrower.open(transport, roster.addresses)
        roster.catalog.add_aliases(Alias(*pair) for pair in settings.aliases)
        keeper.restore(roster, trust.fingerprint, asked)
        register.restore(roster.catalog, trust.fingerprint)
        Service(host, roster, mesh, Lender(library, shelf, roster.catalog)).add_to(server)
        await server.start()

        embedder, dashboard = Embedder(roster, library, attempts), Dashboard(roster)
        router = Router(roster, library, embedder)
        entry = Entry(roster, library, attempts, router)
        routes = [
            *Status(roster, problems, stockroom.covered).routes(),
            *Models(roster, library, attempts, settings.placement).routes(),
            *Adapters(roster, supplier, attempts.claims).routes(),
            *Metrics(roster, attempts.meters.registry).routes(),
            *dashboard.routes(),
        ]
        token = settings.api_key or trust.api_token
        guard = Guard(token, settings.api_key is not None, settings.cors_origins)
        runner = await stack.enter_async_context(running(build_app(entry, embedder, roster, routes, guard)))
        # On the way out, last first: peers learn at once, and open streams end with an error while they can.
        stack.push_async_callback(server.stop, None)
        stack.callback(host.close)
        stack.callback(attempts.close)

        chores = [
            coordinator.run(),
            stockroom.run(),
            keeper.run(roster, asked),
            keeper.tidy(roster, library),
            register.follow_flags(roster),
            register.keep(roster),
            supplier.stock(register.stored),
            own.watch(),
            machine.watch(),
            *(gauge.run(roster.nodes) for gauge in gauges),
            router.run(),
            dashboard.run(),
        ]
        chores += [borrower.watch(roster.changed), *(mesh.seek(*peer) for peer in settings.peers)]
        for chore in chores + ([discovery.run()] if settings.mdns else []):
            tasks.create_task(chore)
        await web.SockSite(runner, listener, backlog=1024).start()

        url = f"http://{join(settings.host or '127.0.0.1', listener.getsockname()[1])}"
        on_started(Started(roster.name, url, own.addresses, workers, key if key_is_new else None))
        await asyncio.Future()


def _describe_models(library: Library, settings: Settings, remembered: dict[str, Model]) -> list[Model]:
    models: dict[str, Model] = {}
    for rank, text in enumerate(settings.models):
        model = replace(
            library.describe(text, settings.context or 0, settings.placement, remembered), rank=rank
        )
        if rank == 0:
            model = replace(model, ask=replace(model.ask, template=settings.chat_template))
        if settings.draft in ("ngram", "off") or (settings.draft and rank == 0):
            model = library.with_draft(model, settings.draft, remembered)
        if models.setdefault(model.name, model) is not model:
            raise SetupError(f"--model names {model.name} twice; a cluster serves a model at one precision")
    return list(models.values())
