"""Runs the members of a group on threads of one process, without the cluster."""

import queue
from concurrent.futures import ThreadPoolExecutor

from engines.buffers import HiddenStates
from engines.groups import Share
from engines.select import member_engine
from tests.support.shards import convert_whole, core_backend, load_shard


class QueueExchange:
    def __init__(self, queues, rank):
        self._queues = queues  # by sender and receiver
        self._rank = rank

    def gather(self, own, sizes):
        for outbox in self._queues[self._rank]:
            outbox.put(own)
        return self._receive(sizes)

    def collect(self, own, sizes):
        self._queues[self._rank][0].put(own)
        return bytearray() if self._rank else self._receive(sizes)

    def _receive(self, sizes):
        pieces = [row[self._rank].get(timeout=10) for row in self._queues]
        assert list(map(len, pieces)) == list(sizes)
        return bytearray().join(pieces)


class ThreadGroup:
    """A shard. Each member converts its share, which must be the bytes that it would cut from the whole part."""

    def __init__(self, model, sizes, layers=None, pages=64, **options):
        queues = [[queue.SimpleQueue() for _ in sizes] for _ in sizes]
        layers = layers or range(model.engine.layers)
        self.members = []
        for rank in range(len(sizes)):
            engine = member_engine(model.engine, Share(sizes, rank))

            def read(name, engine=engine):
                converted = convert_whole(engine, name, model.precision)
                cut = engine.cut(name, model.part(name), model.precision)
                assert converted.keys() == cut.keys()
                assert all(converted[key].equal(cut[key]) for key in cut)
                return converted

            shard = load_shard(engine, layers, read, model.precision, pages, core_backend(), **options)
            self.members.append(shard.joined(QueueExchange(queues, rank)))

    def forward(self, inputs, batch):
        hidden = inputs if isinstance(inputs, HiddenStates) else self.members[0].embed(inputs, batch)
        results = self._on_all(lambda member: member.forward(hidden, batch))
        assert all(result == results[0] for result in results)
        return results[0]

    def logits(self, hidden):
        return self._on_all(lambda member: member.logits(hidden))[0]

    def _on_all(self, call):
        with ThreadPoolExecutor(len(self.members)) as threads:
            return list(threads.map(call, self.members))
