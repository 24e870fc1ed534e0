"""What a node's floors stand on: its view of the cluster, its files, its devices and its ports."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cluster.adapters.store import AdapterStore
from cluster.budget.work import RequestBudget
from cluster.config.addresses import GROUP_PORT, HTTP_PORT, PEER_PORT
from cluster.config.home import Home
from cluster.config.settings import Settings
from cluster.config.tls import Tls
from cluster.control.adapter_flags import AdapterFlags
from cluster.control.catalog import Catalog
from cluster.control.catalog_store import CatalogStore
from cluster.control.describer import ModelDescriber
from cluster.control.model_flags import ModelFlags
from cluster.control.snapshot import Snapshot
from cluster.kv_store import KvStore
from cluster.machine.awake import keep_awake
from cluster.machine.budgets import BudgetMonitor
from cluster.machine.hardware import open_workers
from cluster.machine.health import Machine
from cluster.machine.limits import usable_cores
from cluster.machine.speed import SpeedMonitor
from cluster.machine.supervisor import Chore
from cluster.machine.watchdog import Watchdog
from cluster.machine.worker import Worker
from cluster.models.repository import ModelRepository
from cluster.peers.addresses import join
from cluster.peers.group_port import GroupPort
from cluster.peers.ports import bind, http_socket
from cluster.peers.roster import Roster
from cluster.peers.transfer import PeerFileClient
from cluster.peers.transport import Transport
from cluster.peers.trust import Trust
from cluster.protocol.node_api import NodeApi
from cluster.text.language_cache import LanguageCache
from topology.state import NodeId, NodeState

Chores = dict[str, Chore]  # by what each does. One that fails is called again.


@dataclass(frozen=True)
class View:
    """What the floors know of the cluster. It stays in this package: a class gets only the parts that it needs."""

    roster: Roster
    catalog: Catalog
    own_state: Callable[[], NodeState]
    api_of: Callable[[NodeId], NodeApi]

    def snapshot(self) -> list[NodeState]:
        return [self.own_state(), *self.roster.peers()]


class Files:
    """Models and adapters, from this node's disk, the hub or a peer."""

    def __init__(self, home: Home, budget: RequestBudget, kv_disk: int | None) -> None:
        self.kv_store = KvStore(home.cache, kv_disk)
        self.peer_client = PeerFileClient()
        self.repository = ModelRepository(home.cache, self.peer_client)
        self.languages = LanguageCache(self.repository, budget)
        self.describer = ModelDescriber(self.repository, self.languages)
        self.adapter_store = AdapterStore(home.cache, self.repository, self.peer_client)


@dataclass(frozen=True)
class Hardware:
    workers: Sequence[Worker]
    monitors: Sequence[SpeedMonitor]
    machine: Machine

    def chores(self, snapshot: Snapshot, on_change: Callable[[], None]) -> Chores:
        chores: Chores = {
            "Watching the disk": self.machine.watch,
            "Keeping awake": functools.partial(keep_awake, snapshot),
        }
        for worker, monitor in zip(self.workers, self.monitors, strict=True):
            name = worker.device.name
            chores[f"Measuring {name}"] = functools.partial(monitor.run, snapshot)
            chores[f"Watching {name}"] = functools.partial(Watchdog(worker).run, on_change)
            if not worker.device.fixed:
                budget = BudgetMonitor(worker)
                chores[f"Watching the memory of {name}"] = functools.partial(budget.run, snapshot, on_change)
        return chores


async def open_hardware(settings: Settings, home: Home, stack: contextlib.AsyncExitStack) -> Hardware:
    opened = await open_workers(settings, settings.threads or usable_cores())
    workers = opened.workers
    for worker in workers:
        stack.callback(worker.thread.close)
    monitors = [SpeedMonitor(worker) for worker in workers]
    for monitor in monitors:
        await monitor.read()
    return Hardware(workers, monitors, Machine(opened.warnings, home.cache))


@dataclass(frozen=True)
class Startup:
    """What the catalog starts with: the stored records, and those of the flags."""

    store: CatalogStore
    model_flags: ModelFlags
    adapter_flags: AdapterFlags


async def read_startup(settings: Settings, store: CatalogStore, files: Files) -> Startup:
    adapter_flags = AdapterFlags(settings, files.adapter_store, store)
    model_flags = ModelFlags(settings, files.describer, files.repository, store)
    await model_flags.describe()
    await files.adapter_store.run(adapter_flags.describe, model_flags.models)
    return Startup(store, model_flags, adapter_flags)


class Ports:
    """The three ports, bound but not yet served, and the key that guards them."""

    def __init__(
        self, settings: Settings, home: Home, stack: contextlib.AsyncExitStack, tls: Tls | None
    ) -> None:
        self.tls = tls
        self.scheme = "https" if tls else "http"
        listen = functools.partial(http_socket, settings.host)
        self.http_socket = stack.enter_context(bind("--port", settings.port, HTTP_PORT, listen))
        self.url = f"{self.scheme}://{join(settings.host or '127.0.0.1', self.http_socket.getsockname()[1])}"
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
            chosen = settings.group_port
            if chosen is None and settings.peer_port == 0:  # any port will do for this one too
                chosen = 0
            listener = stack.enter_context(bind("--group-port", chosen, GROUP_PORT, listen))
            self.group_port = GroupPort(listener, self.trust.certificates())
