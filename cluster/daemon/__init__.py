"""Wires a node together, and runs it."""

import asyncio
import contextlib
import functools
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from cluster import __version__
from cluster.api.server import connection_limit, serving
from cluster.budget.memory import bound_for
from cluster.budget.work import RequestBudget
from cluster.config.home import Home
from cluster.config.settings import Settings
from cluster.config.tls import Tls, load_tls
from cluster.control.access_token_store import AccessTokenStore
from cluster.control.catalog import Catalog
from cluster.control.catalog_store import CatalogStore
from cluster.daemon.floors import ApiFloor, ControlFloor, EntryFloor, PeersFloor, RingFloor
from cluster.daemon.ground import Chores, Files, Hardware, Ports, View, open_hardware, read_startup
from cluster.daemon.leaving import leave
from cluster.machine.crashes import reporting_crashes
from cluster.machine.limits import host_memory
from cluster.machine.rlimits import raise_file_limit, within_memory_limits
from cluster.machine.supervisor import Supervisor
from cluster.machine.worker import Worker
from cluster.peers.roster import Roster
from cluster.protocol.node_api import NodeApi
from topology.draining import as_draining
from topology.state import NodeId, NodeState


@dataclass(frozen=True)
class Started:
    """What the user should know once the node serves."""

    name: str
    url: str
    peer_addresses: tuple[str, ...]
    workers: Sequence[Worker]
    new_key: str | None
    tls: Tls | None = None


async def serve(
    settings: Settings, on_started: Callable[[Started], None], stop: asyncio.Event | None = None
) -> None:
    """Runs until it is cancelled. Once `stop` is set, it drains for a few seconds, and cancels itself."""
    home = Home.at(settings.home)
    tls = load_tls(settings)
    open_files = raise_file_limit()
    budget = RequestBudget(bound_for(within_memory_limits(host_memory().total)))
    files = Files(home, budget, settings.kv_disk)
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(budget.close)
        stack.enter_context(reporting_crashes(home.cache))
        hardware = await open_hardware(settings, home, stack)
        node_id, number = stack.enter_context(home.identity())
        startup = await read_startup(settings, CatalogStore(home.data, number), files)
        ports = Ports(settings, home, stack, tls)
        # Entered before the servers, so that they stop first and add no task to a closed group.
        tasks = await stack.enter_async_context(Supervisor())

        # Only these two reach from a lower floor to a higher one. Nothing calls them until all are built.
        def own_state() -> NodeState:
            state = _own_state(view, hardware, peers, ring, control, entry, tasks)
            state = replace(state, idle_unload=settings.idle_unload)
            return as_draining(state) if control.drainer.is_draining else state

        def api_of(node: NodeId) -> NodeApi:
            return ring.local_node if node == roster.id else peers.mesh.api_of(node)

        roster = Roster(node_id, settings.name or _default_name(number), renamable=not settings.name)
        view = View(roster, Catalog(on_change=roster.announce), own_state, api_of)
        peers = PeersFloor(settings, view, files, ports, tasks, functools.partial(home.store_id, number))
        entry = EntryFloor(view, files, budget)
        ring = RingFloor(view, files, hardware, entry.leases, peers.kv_exchange, peers.group_port, tasks)
        control = ControlFloor(view, files, startup, ring)
        token_store = AccessTokenStore(home.data, number, ports.trust.fingerprint, view.catalog.access_tokens)
        api = ApiFloor(settings, view, files, ports, peers, ring, control, entry, budget, token_store)

        control.fill_catalog(settings, ports.trust.fingerprint)
        await peers.start(ring.local_node)
        http = serving(api.app, ports.http_socket, connection_limit(open_files), tls.context if tls else None)
        await stack.enter_async_context(http)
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
            "Saving the tokens": functools.partial(token_store.run, roster.changed),
            "Fitting the router": entry.scorer.run,
            "Recording events": api.dashboard.run,
        }
        for name, chore in chores.items():
            tasks.keep_running(name, chore)

        on_started(Started(roster.name, ports.url, peers.own.addresses, hardware.workers, ports.new_key, tls))
        await (stop.wait() if stop else asyncio.Future())
        await leave(roster, control.drainer, api.open_requests)
        # The chores never end by themselves, and their group cancels them only on the way out of an error.
        raise asyncio.CancelledError


def _default_name(number: int) -> str:
    host = socket.gethostname()
    return f"{host}-{number + 1}" if number else host


def _own_state(
    view: View,
    hardware: Hardware,
    peers: PeersFloor,
    ring: RingFloor,
    control: ControlFloor,
    entry: EntryFloor,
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
        access_tokens=view.catalog.access_tokens.records,
        access_token_usage=view.catalog.access_tokens.usage(),
        devices=ring.devices(),
        deployments=ring.local_node.deployments(),
        failures=ring.local_node.failures(),
        adapter_statuses=ring.adapter_loader.statuses(),
        stored_adapters=ring.adapter_mirror.revisions(),
        stock=control.prefetcher.stored_layers(),
        unplaced=control.coordinator.unplaced(),
        awaited=entry.dispatcher.awaited(),
        leases=entry.leases.held(),
        group_port=peers.group_port.port,
        lap_times=control.lap_times.published(),
        disk_free=hardware.machine.disk_free,
        warnings=(
            *hardware.machine.warnings,
            *control.warnings(),
            *ring.warnings(),
            *peers.warnings(),
            *tasks.warnings(),
        ),
    )
