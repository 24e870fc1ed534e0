"""A real gRPC server, whose caller is lost."""

import asyncio
import logging

import grpc
import pytest
from grpc._cython.cygrpc import ExecuteBatchError

from cluster.peers.transport import Transport
from cluster.peers.trust import Trust


@pytest.mark.parametrize(("fault", "logged"), [(ExecuteBatchError, False), (KeyError, True)])
async def test_a_reply_that_cannot_be_sent_leaves_no_traceback_and_a_bug_does(caplog, fault, logged):
    async def read(request, context):
        raise fault("as gRPC's own write does, when the connection is cut at that moment")

    transport, ended = Transport(Trust("a key").certificates()), asyncio.Event()
    server = transport.server()
    server.add_registered_method_handlers("ringlet.Node", {"Read": grpc.unary_unary_rpc_method_handler(read)})
    port = transport.listen(server, "127.0.0.1:0")
    await server.start()
    seen = []
    logger = logging.getLogger("grpc._cython.cygrpc")
    logger.filters.insert(0, spy := lambda record: seen.append(record) or ended.set() or True)
    async with transport.channel(f"127.0.0.1:{port}") as channel:
        call = channel.unary_unary("/ringlet.Node/Read")(b"")
        await ended.wait()
        call.cancel()
    await server.stop(None)
    logger.removeFilter(spy)
    assert seen and ("Traceback" in caplog.text) == logged
