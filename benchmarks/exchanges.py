"""What one exchange between two members takes: over a blocking gRPC stream, torch's Gloo, and Ringlet's TLS socket.

Two processes on a core each swap messages of the sizes that groups send. gRPC and the socket use the cluster's
mutual TLS. Gloo runs without encryption, which favours it. The transports take turns, and the medians count.
"""

import argparse
import contextlib
import multiprocessing
import os
import queue
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from statistics import median

import grpc
import torch
import torch.distributed

from benchmarks.common import CORES, processor
from cluster.peers.exchange import SocketExchange
from cluster.peers.group_port import tls_context
from cluster.peers.transport import Transport
from cluster.peers.trust import NODE_NAME, Certificates, Trust

SIZES = {
    4 << 10: "half of a row 2,048 wide",
    16 << 10: "half of an MLP's row 8,192 wide",
    96 << 10: "half of 49,152 logits",
    2 << 20: "half of an MLP's 128 rows",
}
ROUND_BYTES = 4 << 20
MOST_SWAPS = 100  # in a round

Swap = Callable[[bytes], object]


@contextlib.contextmanager
def tls_socket(rank: int, pipe: Connection, certificates: Certificates) -> Iterator[Swap]:
    if rank == 0:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            pipe.send(listener.getsockname())
            plain = listener.accept()[0]
    else:
        plain = socket.create_connection(pipe.recv())
    plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    context = tls_context(certificates, server=rank == 0)
    with context.wrap_socket(plain, rank == 0, server_hostname=NODE_NAME if rank else None) as connection:
        exchange = SocketExchange(rank, {1 - rank: connection})
        yield lambda data: exchange.gather(data, (len(data), len(data)))


@contextlib.contextmanager
def grpc_stream(rank: int, pipe: Connection, certificates: Certificates) -> Iterator[Swap]:
    """gRPC's blocking API takes what is to be sent from an iterator, which another of its threads reads."""
    outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
    with contextlib.ExitStack() as stack:
        if rank == 0:
            calls: queue.SimpleQueue[Iterator[bytes]] = queue.SimpleQueue()

            def answer(requests: Iterator[bytes], context: object) -> Iterator[bytes]:
                calls.put(requests)
                return iter(outbox.get, None)

            methods = {"Swap": grpc.stream_stream_rpc_method_handler(answer)}
            server = grpc.server(
                ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("Bench", methods)]
            )
            pipe.send(Transport(certificates).listen(server, "127.0.0.1:0"))
            server.start()
            stack.callback(server.stop, None)
            inbox = calls.get()
        else:
            channel = stack.enter_context(
                Transport(certificates).blocking_channel(f"127.0.0.1:{pipe.recv()}")
            )
            inbox = channel.stream_stream("/Bench/Swap")(iter(outbox.get, None))
        stack.callback(outbox.put, None)

        def swap(data: bytes) -> bytes:
            outbox.put(data)
            return next(inbox)

        yield swap


@contextlib.contextmanager
def gloo(rank: int, folder: str) -> Iterator[Swap]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    buffers = {size: [torch.zeros(size, dtype=torch.uint8) for _ in range(3)] for size in SIZES}
    try:
        yield lambda data: torch.distributed.all_gather(buffers[len(data)][:2], buffers[len(data)][2])
    finally:
        torch.distributed.destroy_process_group()


def seconds_each(swap: Swap, size: int) -> float:
    data = bytes(size)
    count = min(MOST_SWAPS, ROUND_BYTES // size)
    swap(data)
    began = time.perf_counter()
    for _ in range(count):
        swap(data)
    return (time.perf_counter() - began) / count


def member(rank: int, pipe: Connection, folder: str, key: str, rounds: int) -> dict[int, dict[str, float]]:
    os.sched_setaffinity(0, {CORES[rank % len(CORES)]})
    torch.set_num_threads(1)
    certificates = Trust(key).certificates()
    with contextlib.ExitStack() as stack:
        swaps = {
            "TLS socket": stack.enter_context(tls_socket(rank, pipe, certificates)),
            "gRPC stream": stack.enter_context(grpc_stream(rank, pipe, certificates)),
            "Gloo": stack.enter_context(gloo(rank, folder)),
        }
        medians = {}
        for size in SIZES:
            times = [{name: seconds_each(swap, size) for name, swap in swaps.items()} for _ in range(rounds)]
            medians[size] = {name: median(each[name] for each in times) for name in swaps}
        swaps["TLS socket"](b"done")  # neither leaves while the other still reads
    return medians


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    context = multiprocessing.get_context("fork")  # before gRPC or Gloo has started a thread
    near, far = context.Pipe()
    key = os.urandom(16).hex()
    with tempfile.TemporaryDirectory() as folder:
        other = context.Process(target=member, args=(1, far, folder, key, rounds), daemon=True)
        other.start()
        medians = member(0, near, folder, key, rounds)
        other.join()
    names = list(medians[min(SIZES)])
    print(f"{processor()}; loopback; microseconds for an exchange, median of {rounds} rounds\n")
    print(f"| Each way | As for | {' | '.join(names)} |\n" + "| --- " * (2 + len(names)) + "|")
    for size, times in medians.items():
        cells = (f"{1e6 * seconds:.0f} ({seconds / min(times.values()):.2f}x)" for seconds in times.values())
        print(f"| {size >> 10} KiB | {SIZES[size]} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
