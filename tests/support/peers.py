"""Nodes that have only their `cluster/peers` floor, on loopback, and a relay to put between two of them."""

import asyncio
import contextlib
import functools
from dataclasses import replace

from cluster.peers.digests import DigestCodec
from cluster.peers.mesh import Mesh
from cluster.peers.problems import PeerProblems
from cluster.peers.roster import Roster
from cluster.peers.service import NodeService
from cluster.peers.transport import Transport
from cluster.peers.trust import Trust
from cluster.protocol.job import Token


@functools.cache
def transport():
    return Transport(Trust("a key").certificates())


async def until(condition, seconds=60):
    async with asyncio.timeout(seconds):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.02)


class RecordingRoster(Roster):
    def __init__(self, id, name):
        super().__init__(id, name)
        self.losses = []

    def lose(self, node, reason):
        self.losses.append((self.name_of(node), reason))
        super().lose(node, reason)


class Peer:
    """As a head, it records each job and answers with one token, once `answering` is set."""

    def __init__(self, name, id=None):
        self.roster = RecordingRoster(id or name, name)
        self.fields = {}  # of its state
        self.heard = []
        self.stored_ids = []
        self.jobs = []
        self.answering = asyncio.Event()
        self.answering.set()

    def state(self):
        return replace(self.roster.membership(), **self.fields)

    def alive(self):
        return sorted(peer.name for peer in self.roster.peers())

    def on_state(self, state):
        self.heard.append(state)

    async def generate(self, plan, job):
        self.jobs.append(job)
        await self.answering.wait()
        yield Token(7, len(job.tokens), "length")

    @contextlib.asynccontextmanager
    async def running(self, service=NodeService, port=0):
        server = transport().server()
        self.port = transport().listen(server, f"127.0.0.1:{port}")
        self.address = f"127.0.0.1:{self.port}"
        self.fields.setdefault("addresses", (self.address,))
        digests = DigestCodec()
        tasks = _Tasks()
        self.mesh = Mesh(
            self.roster,
            transport(),
            digests,
            PeerProblems(),
            tasks,
            self.state,
            self.on_state,
            self.stored_ids.append,
        )
        self.service = service(self, self.state, self.mesh.hear, digests, None)
        self.service.add_to(server)
        await server.start()
        try:
            yield self
        finally:
            await server.stop(None)
            await tasks.stop()


class _Tasks:
    """Fails the test if one of its tasks raised, which in a plain task group would end the daemon."""

    def __init__(self):
        self._tasks = []

    def create_task(self, coroutine):
        self._tasks.append(asyncio.create_task(coroutine))

    async def stop(self):
        for task in self._tasks:
            task.cancel()
        results = await asyncio.gather(*self._tasks, return_exceptions=True)
        assert not [result for result in results if isinstance(result, Exception)]


async def meet(one, other):
    await one.mesh.greet(other.fields["addresses"][0])
    await until(lambda: other.roster.name in one.alive() and one.roster.name in other.alive())


class Relay:
    """Carries TCP connections to a loopback port. Towards it, they share one link of a given speed."""

    def __init__(self, bits_per_second=1e10):
        self.carried = []  # the bytes towards the port, for each connection
        self.passing = asyncio.Event()  # while it is clear, the link is silent
        self.passing.set()
        self._bits_per_second = bits_per_second
        self._link = asyncio.Lock()
        self._writers = []

    @contextlib.asynccontextmanager
    async def before(self, peer):
        """Becomes the only address that the peer names."""
        async with await asyncio.start_server(
            functools.partial(self._carry, peer.port), "127.0.0.1"
        ) as server:
            self.address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
            peer.fields["addresses"] = (self.address,)
            try:
                yield self
            finally:
                self.passing.set()
                self.cut()

    def cut(self):
        """Breaks the connections that are open now."""
        while self._writers:
            self._writers.pop().transport.abort()

    async def _carry(self, port, reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        self._writers += [writer, far_writer]
        self.carried.append(0)
        await asyncio.gather(
            self._copy(reader, far_writer, len(self.carried) - 1), self._copy(far_reader, writer)
        )

    async def _copy(self, reader, writer, connection=None):
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            while data := await reader.read(16384):
                await self.passing.wait()
                if connection is not None:
                    self.carried[connection] += len(data)
                    async with self._link:
                        await asyncio.sleep(8 * len(data) / self._bits_per_second)
                writer.write(data)
                await writer.drain()
