"""Each class here builds one floor of a node from those that it is given."""

import functools
from collections.abc import Callable
from dataclasses import replace

from cluster.adapters.loader import AdapterLoader
from cluster.adapters.mirror import AdapterMirror
from cluster.api.app import build_app
from cluster.api.auth import Auth
from cluster.api.node.access_tokens import AccessTokenRoutes
from cluster.api.node.adapters import AdapterRoutes
from cluster.api.node.dashboard import Dashboard
from cluster.api.node.draining import DrainRoutes
from cluster.api.node.manager import ModelManager
from cluster.api.node.metrics import MetricsRoutes
from cluster.api.node.models import ModelRoutes
from cluster.api.node.rendering import RenderingRoutes
from cluster.api.node.search import SearchRoutes
from cluster.api.node.status import StatusRoutes
from cluster.api.node.suggestions import SuggestionRoutes
from cluster.api.ollama.models import OllamaModels
from cluster.api.open_requests import OpenRequests
from cluster.budget.work import RequestBudget
from cluster.config.settings import Settings
from cluster.control.access_token_store import AccessTokenStore
from cluster.control.cleanup import LeftoverCleaner
from cluster.control.coordinator import Coordinator
from cluster.control.default_model import DefaultModel
from cluster.control.drain import Drainer
from cluster.control.keep_alive import KeepAlive
from cluster.control.lap_times import LapTimes
from cluster.control.prefetcher import LayerPrefetcher
from cluster.daemon.ground import Chores, Files, Hardware, Ports, Startup, View
from cluster.entry.dispatcher import Dispatcher
from cluster.entry.embedding import Embedder
from cluster.entry.entry_node import EntryNode
from cluster.entry.leases import AdapterLeases
from cluster.entry.metrics import RequestMetrics
from cluster.entry.preprocessor import Preprocessor
from cluster.entry.routing.router import Router
from cluster.entry.routing.scorer import Scorer
from cluster.machine.supervisor import Supervisor
from cluster.models.background import BackgroundWork
from cluster.peers.addresses import OwnAddresses, join
from cluster.peers.digests import DigestCodec
from cluster.peers.discovery import Discovery
from cluster.peers.group_port import GroupPort
from cluster.peers.kv_exchange import KvExchange
from cluster.peers.link_speed import LinkMeter
from cluster.peers.mesh import Mesh
from cluster.peers.problems import PeerProblems
from cluster.peers.service import NodeService
from cluster.peers.transfer import PeerFileServer
from cluster.protocol.node_api import NodeApi
from cluster.ring.deployment import Deployment
from cluster.ring.encoders import EncoderLoader
from cluster.ring.lasting.writer import KvWriter
from cluster.ring.local_node import LocalNode
from topology.state import Alias, Device, NodeId


class PeersFloor:
    def __init__(
        self,
        settings: Settings,
        view: View,
        files: Files,
        ports: Ports,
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
        self.group_port = ports.group_port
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
            "Answering members of groups": self.group_port.run,
            "Measuring links": LinkMeter(self._view.roster, self.group_port, self._view.own_state).run,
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


class EntryFloor:
    def __init__(self, view: View, files: Files, budget: RequestBudget) -> None:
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


class RingFloor:
    def __init__(
        self,
        view: View,
        files: Files,
        hardware: Hardware,
        leases: AdapterLeases,
        kv_exchange: KvExchange,
        group_port: GroupPort,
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
            group_port=group_port,
            background=BackgroundWork(files.repository, view.snapshot),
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


class ControlFloor:
    def __init__(self, view: View, files: Files, startup: Startup, ring: RingFloor) -> None:
        self._view = view
        self._files = files
        self._startup = startup
        self._adapter_mirror = ring.adapter_mirror
        self.lap_times = LapTimes(ring.local_node.deployments)
        self.drainer = Drainer(view.roster, view.snapshot, ring.kv_writer.hand_over)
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
            "Timing laps": self.lap_times.run,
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


class ApiFloor:
    def __init__(
        self,
        settings: Settings,
        view: View,
        files: Files,
        ports: Ports,
        peers: PeersFloor,
        ring: RingFloor,
        control: ControlFloor,
        entry: EntryFloor,
        budget: RequestBudget,
        token_store: AccessTokenStore,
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
            view.catalog, view.snapshot, files.repository, files.describer, settings.placement, settings.split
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
        self.open_requests = OpenRequests()
        draining = DrainRoutes(view.roster, control.drainer, self.open_requests)
        tokens = AccessTokenRoutes(
            view.catalog.access_tokens, token_store, view.roster, entry.metrics.registry
        )
        page = (self.dashboard, SuggestionRoutes(view.snapshot, settings.placement), RenderingRoutes())
        groups = (status, models, search, adapters, tokens, draining, metrics, *page)
        auth = Auth(
            keys=settings.api_keys or (ports.trust.api_token,),
            always=bool(settings.api_keys),
            origins=settings.cors_origins,
            tokens=view.catalog.access_tokens,
            networks=settings.allowed_networks,
            hosts=settings.allowed_hosts + (ports.tls.names if ports.tls else ()),
            scheme=ports.scheme,
        )
        self.app = build_app(
            entry=entry.node,
            embedder=entry.embedder,
            catalog=view.catalog,
            snapshot=view.snapshot,
            node_routes=[route for group in groups for route in group.routes()],
            auth=auth,
            budget=budget,
            ollama_routes=OllamaModels(view.catalog, manager).routes(),
        )
        self.app.middlewares.append(self.open_requests.track)
