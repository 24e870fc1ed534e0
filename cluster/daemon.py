"""Wires a node together, and runs it. Each class here builds one floor from those that it is given."""

import asyncio
import contextlib
import functools
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from cluster import __version__
from cluster.adapters.loader import AdapterLoader
from cluster.adapters.mirror import AdapterMirror
from cluster.adapters.store import AdapterStore
from cluster.api.app import build_app
from cluster.api.auth import Auth
from cluster.api.node.adapters import AdapterRoutes
from cluster.api.node.dashboard import Dashboard
from cluster.api.node.manager import ModelManager
from cluster.api.node.metrics import MetricsRoutes
from cluster.api.node.models import ModelRoutes
from cluster.api.node.search import SearchRoutes
from cluster.api.node.status import StatusRoutes
from cluster.api.ollama.models import OllamaModels
from cluster.api.server import connection_limit, serving
from cluster.budget.memory import bound_for
from cluster.budget.work import RequestBudget
from cluster.config.addresses import HTTP_PORT, PEER_PORT
from cluster.config.home import Home
from cluster.config.settings import Settings
from cluster.control.adapter_flags import AdapterFlags
from cluster.control.catalog import Catalog
from cluster.control.catalog_store import CatalogStore
from cluster.control.cleanup import LeftoverCleaner
from cluster.control.coordinator import Coordinator
from cluster.control.default_model import DefaultModel
from cluster.control.describer import ModelDescriber
from cluster.control.keep_alive import KeepAlive
from cluster.control.model_flags import ModelFlags
from cluster.control.prefetcher import LayerPrefetcher
from cluster.control.snapshot import Snapshot
from cluster.entry.dispatcher import Dispatcher
from cluster.entry.embedding import Embedder
from cluster.entry.entry_node import EntryNode
from cluster.entry.leases import AdapterLeases
from cluster.entry.metrics import RequestMetrics
from cluster.entry.preprocessor import Preprocessor
from cluster.entry.routing.router import Router
from cluster.entry.routing.scorer import Scorer
from cluster.kv_store import KvStore
from cluster.machine.crashes import reporting_crashes
from cluster.machine.hardware import open_workers
from cluster.machine.health import Machine
from cluster.machine.limits import host_memory, usable_cores
from cluster.machine.rlimits import raise_file_limit, within_memory_limits
from cluster.machine.speed import SpeedMonitor
from cluster.machine.supervisor import Chore, Supervisor
from cluster.machine.watchdog import Watchdog
from cluster.machine.worker import Worker
from cluster.models.repository import ModelRepository
from cluster.peers.addresses import OwnAddresses, join
from cluster.peers.digests import DigestCodec
from cluster.peers.discovery import Discovery
from cluster.peers.kv_exchange import KvExchange
from cluster.peers.mesh import Mesh
from cluster.peers.ports import bind, http_socket
from cluster.peers.problems import PeerProblems
from cluster.peers.roster import Roster
from cluster.peers.service import NodeService
from cluster.peers.transfer import PeerFileClient, PeerFileServer
from cluster.peers.transport import Transport
from cluster.peers.trust import Trust
from cluster.protocol.node_api import NodeApi
from cluster.ring.deployment import Deployment
from cluster.ring.encoders import EncoderLoader
from cluster.ring.lasting.writer import KvWriter
from cluster.ring.local_node import LocalNode
from cluster.text.language_cache import LanguageCache
from topology.state import Alias, Device, NodeId, NodeState

Chores = dict[str, Chore]  # by what each does. One that fails is called again.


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
    open_files = raise_file_limit()
    budget = RequestBudget(bound_for(within_memory_limits(host_memory().total)))
    files = _Files(home, budget, settings.kv_disk)
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(budget.close)
        stack.enter_context(reporting_crashes(home.cache))
        hardware = await _open_hardware(settings, home, stack)
        node_id, number = stack.enter_context(home.identity())
        startup = await _read_startup(settings, CatalogStore(home.data, number), files)
        ports = _Ports(settings, home, stack)
        # Entered before the servers, so that they stop first and add no task to a closed group.
        tasks = await stack.enter_async_context(Supervisor())

        # Only these two reach from a lower floor to a higher one. Nothing calls them until all are built.
        def own_state() -> NodeState:
            return _own_state(view, hardware, peers, ring, control, entry, tasks)

        def api_of(node: NodeId) -> NodeApi:
            return ring.local_node if node == roster.id else peers.mesh.api_of(node)

        roster = Roster(node_id, settings.name or _default_name(number), renamable=not settings.name)
        view = _View(roster, Catalog(on_change=roster.announce), own_state, api_of)
        peers = _PeersFloor(settings, view, files, ports, tasks, functools.partial(home.store_id, number))
        entry = _EntryFloor(view, files, budget)
        ring = _RingFloor(view, files, hardware, entry.leases, peers.kv_exchange, tasks)
        control = _ControlFloor(view, files, startup, ring)
        api = _ApiFloor(settings, view, files, ports, peers, ring, control, entry, budget)

        control.fill_catalog(settings, ports.trust.fingerprint)
        await peers.start(ring.local_node)
        await stack.enter_async_context(serving(api.app, ports.http_socket, connection_limit(open_files)))
        # On the way out, last first: peers learn at once, and open streams end with an error while they can.
        stack.callback(ring.kv_writer.close)
        stack.push_async_callback(ports.peer_server.stop, None)
        stack.callback(ring.local_node.close)
        stack.callback(entry.dispatcher.close)

        chores: Chores = {
            **control.chores(),
            **hardware.chores(view.snapshot, ring.local_node.review_devices),
            **peers.chores(),
            "Copying KV to peers": ring.kv_writer.run,
            "Fitting the router": entry.scorer.run,
            "Recording events": api.dashboard.run,
        }
        for name, chore in chores.items():
            tasks.keep_running(name, chore)

        on_started(Started(roster.name, ports.url, peers.own.addresses, hardware.workers, ports.new_key))
        await asyncio.Future()


def _default_name(number: int) -> str:
    host = socket.gethostname()
    return f"{host}-{number + 1}" if number else host


@dataclass(frozen=True)
class _View:
    """What the floors know of the cluster. It stays in this file: a class gets only the parts that it needs."""

    roster: Roster
    catalog: Catalog
    own_state: Callable[[], NodeState]
    api_of: Callable[[NodeId], NodeApi]

    def snapshot(self) -> list[NodeState]:
        return [self.own_state(), *self.roster.peers()]


class _Files:
    """Models and adapters, from this node's disk, the hub or a peer."""

    def __init__(self, home: Home, budget: RequestBudget, kv_disk: int | None) -> None:
        self.kv_store = KvStore(home.cache, kv_disk)
        self.peer_client = PeerFileClient()
        self.repository = ModelRepository(home.cache, self.peer_client)
        self.languages = LanguageCache(self.repository, budget)
        self.describer = ModelDescriber(self.repository, self.languages)
        self.adapter_store = AdapterStore(home.cache, self.repository, self.peer_client)


@dataclass(frozen=True)
class _Hardware:
    workers: Sequence[Worker]
    monitors: Sequence[SpeedMonitor]
    machine: Machine

    def chores(self, snapshot: Snapshot, on_hang_or_return: Callable[[], None]) -> Chores:
        chores: Chores = {"Watching the disk": self.machine.watch}
        for worker, monitor in zip(self.workers, self.monitors, strict=True):
            name = worker.device.name
            chores[f"Measuring {name}"] = functools.partial(monitor.run, snapshot)
            chores[f"Watching {name}"] = functools.partial(Watchdog(worker).run, on_hang_or_return)
        return chores


async def _open_hardware(settings: Settings, home: Home, stack: contextlib.AsyncExitStack) -> _Hardware:
    workers = await open_workers(settings, settings.threads or usable_cores())
    for worker in workers:
        stack.callback(worker.thread.close)
    monitors = [SpeedMonitor(worker) for worker in workers]
    for monitor in monitors:
        await monitor.read()
    return _Hardware(workers, monitors, Machine(settings.devices, home.cache))


@dataclass(frozen=True)
class _Startup:
    """What the catalog starts with: the stored records, and those of the flags."""

    store: CatalogStore
    model_flags: ModelFlags
    adapter_flags: AdapterFlags


async def _read_startup(settings: Settings, store: CatalogStore, files: _Files) -> _Startup:
    adapter_flags = AdapterFlags(settings, files.adapter_store, store)
    model_flags = ModelFlags(settings, files.describer, files.repository, store)
    await model_flags.describe()
    await files.adapter_store.run(adapter_flags.describe, model_flags.models)
    return _Startup(store, model_flags, adapter_flags)


class _Ports:
    """The two ports, bound but not yet served, and the key that guards them."""

    def __init__(self, settings: Settings, home: Home, stack: contextlib.AsyncExitStack) -> None:
        listen = functools.partial(http_socket, settings.host)
        self.http_socket = stack.enter_context(bind("--port", settings.port, HTTP_PORT, listen))
        self.url = f"http://{join(settings.host or '127.0.0.1', self.http_socket.getsockname()[1])}"
        with home.key(settings.key) as (key, key_is_new):
            self.new_key = key if key_is_new else None
            self.trust = Trust(key)
            self.transport = Transport(self.trust.certificates())
            self.peer_server = self.transport.server()
            self.peer_port = bind(
                "--peer-port",
                settings.peer_port,
                PEER_PORT,
                lambda port: self.transport.listen(self.peer_server, join(settings.host or "::", port)),
            )


class _PeersFloor:
    def __init__(
        self,
        settings: Settings,
        view: _View,
        files: _Files,
        ports: _Ports,
        tasks: Supervisor,
        store_id: Callable[[NodeId], None],
    ) -> None:
        self._settings = settings
        self._view = view
        self._files = files
        self._ports = ports
        self._digests = DigestCodec()
        self.own = OwnAddresses(settings.host, ports.peer_port)
        self.problems = PeerProblems()
        self.kv_exchange = KvExchange(files.kv_store, view.roster, ports.transport)
        self.mesh = Mesh(
            roster=view.roster,
            transport=ports.transport,
            digests=self._digests,
            problems=self.problems,
            tasks=tasks,
            own_state=view.own_state,
            on_state=view.catalog.hear,
            store_id=store_id,
        )
        self._discovery = Discovery(view.roster, ports.trust.fingerprint, self.own, self.mesh, self.problems)

    async def start(self, local_node: NodeApi) -> None:
        """Begins to answer peers' calls."""
        files = self._files
        files.peer_client.open(self._ports.transport, self._view.roster.addresses)
        file_server = PeerFileServer(files.repository, files.adapter_store, self._view.catalog.models)
        service = NodeService(local_node, self._view.own_state, self.mesh.hear, self._digests, file_server)
        service.add_to(self._ports.peer_server)
        self.kv_exchange.add_to(self._ports.peer_server)
        await self._ports.peer_server.start()

    def chores(self) -> Chores:
        changed = self._view.roster.changed
        chores: Chores = {
            "Exchanging KV": self.kv_exchange.watch,
            "Watching its addresses": self.own.watch,
            "Ending reads from lost peers": functools.partial(self._files.peer_client.watch, changed),
        }
        for host, port in self._settings.peers:
            chores[f"Seeking {join(host, port)}"] = functools.partial(self.mesh.seek, host, port)
        if self._settings.mdns:
            chores["Discovery"] = self._discovery.run
        return chores

    def warnings(self) -> list[str]:
        return self._discovery.warnings() if self._settings.mdns else []


class _EntryFloor:
    def __init__(self, view: _View, files: _Files, budget: RequestBudget) -> None:
        preprocessor = Preprocessor(budget)
        self.metrics = RequestMetrics()
        self.leases = AdapterLeases(view.roster, view.catalog, view.snapshot)
        self.dispatcher = Dispatcher(
            roster=view.roster,
            catalog=view.catalog,
            snapshot=view.snapshot,
            api_of=view.api_of,
            leases=self.leases,
            metrics=self.metrics,
        )
        self.embedder = Embedder(
            roster=view.roster,
            catalog=view.catalog,
            repository=files.repository,
            languages=files.languages,
            preprocessor=preprocessor,
            dispatcher=self.dispatcher,
        )
        self.scorer = Scorer(
            catalog=view.catalog,
            snapshot=view.snapshot,
            changed=view.roster.changed,
            embedder=self.embedder,
            describe=lambda name: files.repository.run(files.describer.describe, name),
        )
        router = Router(view.catalog, files.languages, preprocessor, self.scorer)
        self.node = EntryNode(
            view.roster, view.catalog, files.languages, preprocessor, self.dispatcher, router
        )


class _RingFloor:
    def __init__(
        self,
        view: _View,
        files: _Files,
        hardware: _Hardware,
        leases: AdapterLeases,
        kv_exchange: KvExchange,
        tasks: Supervisor,
    ) -> None:
        self.kv_writer = KvWriter(kv_exchange, view.snapshot)
        self.adapter_mirror = AdapterMirror(view.roster, files.adapter_store, leases.adapters_in_use)
        self.adapter_loader = AdapterLoader(
            roster=view.roster,
            store=files.adapter_store,
            adapters_in_use=leases.adapters_in_use,
            own_devices=self.devices,
            make_room=lambda: self.local_node.make_room(),
        )
        self._encoders = EncoderLoader(
            repository=files.repository,
            roster=view.roster,
            own_devices=self.devices,
            make_room=lambda: self.local_node.make_room(),
        )
        new_deployment = functools.partial(
            Deployment,
            workers={worker.device.name: worker for worker in hardware.workers},
            repository=files.repository,
            language_of=files.languages.open,
            adapters=self.adapter_loader,
            encoders=self._encoders,
            roster=view.roster,
            api_of=view.api_of,
            kv_writer=self.kv_writer,
        )
        self.local_node: LocalNode = LocalNode(
            workers=hardware.workers,
            roster=view.roster,
            model_records=view.catalog.model_records,
            new_deployment=new_deployment,
            adapter_bytes=self._unreserved_bytes,
            tasks=tasks,
        )

    def devices(self) -> tuple[Device, ...]:
        unreserved = self._unreserved_bytes
        return tuple(replace(d, used=d.used + unreserved(d.name)) for d in self.local_node.devices())

    def _unreserved_bytes(self, device: str) -> int:
        return self.adapter_loader.unreserved_bytes(device) + self._encoders.held_bytes(device)

    def warnings(self) -> list[str]:
        return [*self.local_node.warnings(), *self.adapter_loader.warnings(), *self.adapter_mirror.warnings()]


class _ControlFloor:
    def __init__(self, view: _View, files: _Files, startup: _Startup, ring: _RingFloor) -> None:
        self._view = view
        self._files = files
        self._startup = startup
        self._adapter_mirror = ring.adapter_mirror
        self.coordinator = Coordinator(
            roster=view.roster,
            catalog=view.catalog,
            snapshot=view.snapshot,
            api_of=view.api_of,
            last_plans=startup.store.last_plans,
        )
        self.prefetcher = LayerPrefetcher(
            repository=files.repository,
            languages=files.languages,
            roster=view.roster,
            snapshot=view.snapshot,
            on_failure=ring.local_node.note_failure,
        )

    def fill_catalog(self, settings: Settings, fingerprint: str) -> None:
        catalog = self._view.catalog
        catalog.add_aliases(Alias(name, model) for name, model in settings.aliases)
        self._startup.store.restore(catalog, fingerprint, self._startup.model_flags.models)
        self._startup.model_flags.publish(catalog)
        self._startup.adapter_flags.publish(catalog)

    def chores(self) -> Chores:
        view = self._view
        store = self._startup.store
        startup = self._startup
        default_model = DefaultModel(view.catalog)
        files = self._files
        cleaner = LeftoverCleaner(
            files.repository, files.languages, files.kv_store, view.snapshot, store.models
        )
        return {
            "Coordinating": self.coordinator.run,
            "Fetching layers ahead": self.prefetcher.run,
            "Saving the catalog": lambda: store.run(view.catalog, view.roster.changed),
            "Publishing its models": lambda: startup.model_flags.run(view.catalog, view.roster),
            "Choosing the default model": lambda: default_model.run(view.snapshot, view.roster.changed),
            "Publishing its adapters": lambda: startup.adapter_flags.run(view.catalog, view.roster),
            "Unloading idle models": KeepAlive(view.catalog, view.snapshot).run,
            "Deleting unused weights": cleaner.run,
            "Copying adapters": functools.partial(self._adapter_mirror.run, store.adapters),
        }

    def warnings(self) -> list[str]:
        return [
            *self.coordinator.warnings(),
            *self.prefetcher.warnings(),
            *self._startup.adapter_flags.warnings(),
        ]


class _ApiFloor:
    def __init__(
        self,
        settings: Settings,
        view: _View,
        files: _Files,
        ports: _Ports,
        peers: _PeersFloor,
        ring: _RingFloor,
        control: _ControlFloor,
        entry: _EntryFloor,
        budget: RequestBudget,
    ) -> None:
        self.dashboard = Dashboard(view.snapshot, view.roster.changed)
        status = StatusRoutes(
            roster=view.roster,
            catalog=view.catalog,
            snapshot=view.snapshot,
            problems=peers.problems,
            covered=control.prefetcher.covered,
        )
        manager = ModelManager(
            view.catalog, view.snapshot, files.repository, files.describer, settings.placement
        )
        search = SearchRoutes(view.snapshot, files.repository)
        models = ModelRoutes(
            catalog=view.catalog,
            snapshot=view.snapshot,
            repository=files.repository,
            manager=manager,
            dispatcher=entry.dispatcher,
        )
        adapters = AdapterRoutes(
            catalog=view.catalog,
            snapshot=view.snapshot,
            changed=view.roster.changed,
            adapter_mirror=ring.adapter_mirror,
            leases=entry.leases,
        )
        metrics = MetricsRoutes(view.snapshot, entry.metrics.registry)
        groups = (status, models, search, adapters, metrics, self.dashboard)
        token = settings.api_key or ports.trust.api_token
        self.app = build_app(
            entry=entry.node,
            embedder=entry.embedder,
            catalog=view.catalog,
            snapshot=view.snapshot,
            node_routes=[route for group in groups for route in group.routes()],
            auth=Auth(token, settings.api_key is not None, settings.cors_origins),
            budget=budget,
            ollama_routes=OllamaModels(view.catalog, manager).routes(),
        )


def _own_state(
    view: _View,
    hardware: _Hardware,
    peers: _PeersFloor,
    ring: _RingFloor,
    control: _ControlFloor,
    entry: _EntryFloor,
    tasks: Supervisor,
) -> NodeState:
    """Gathers what this node tells its peers. It never awaits, so all the fields are of one moment."""
    return replace(
        view.roster.membership(),
        version=__version__,
        addresses=peers.own.addresses,
        models=view.catalog.model_records(),
        adapters=view.catalog.adapter_list.records(),
        aliases=view.catalog.aliases_to_announce(view.roster.peers()),
        devices=ring.devices(),
        deployments=ring.local_node.deployments(),
        failures=ring.local_node.failures(),
        adapter_statuses=ring.adapter_loader.statuses(),
        stored_adapters=ring.adapter_mirror.revisions(),
        stock=control.prefetcher.stored_layers(),
        unplaced=control.coordinator.unplaced(),
        awaited=entry.dispatcher.awaited(),
        leases=entry.leases.held(),
        disk_free=hardware.machine.disk_free,
        warnings=(
            *hardware.machine.warnings,
            *control.warnings(),
            *ring.warnings(),
            *peers.warnings(),
            *tasks.warnings(),
        ),
    )
