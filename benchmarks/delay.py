"""Gives the links between daemons a chosen round trip. It needs Linux, root and iproute2, but not netem.

    with slow_network(0.040) as network, ring(model, cores, budgets) as nodes:
        network.delay(*nodes)

Inside the block, this thread and whatever it starts are in a network namespace of their own. They have
only loopback there, so a hub model must be on disk already. Packets to and from the named daemons' peer
ports detour through a TUN device, behind which a small process holds each for half of the round trip.
HTTP is not delayed. Run this module to see what the link gives.
"""

import collections
import contextlib
import ctypes
import fcntl
import os
import select
import socket
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

CLONE_NEWNET = 0x40000000
TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
MTU = 65_000
WINDOW = "initcwnd 100 initrwnd 100"  # in packets, so that no frame waits for TCP's slow start
SETTINGS = {
    "conf/all/route_localnet": "1",
    "conf/all/accept_local": "1",
    "conf/all/rp_filter": "0",
    "conf/slow/rp_filter": "0",
    "tcp_slow_start_after_idle": "0",
    "tcp_rmem": "4096 8388608 16777216",
    "tcp_wmem": "4096 8388608 16777216",
    "tcp_congestion_control": "reno",  # BBR would pace a frame over a whole round trip
}


class Network:
    def delay(self, *daemons) -> None:
        """It takes effect at once, on open connections too. Name both ends of a link."""
        for daemon in daemons:
            self.delay_port(int(daemon.peer_address.rpartition(":")[2]))

    def delay_port(self, port: int) -> None:
        for end in ("sport", "dport"):
            _ip(f"rule add priority 10 iif lo ipproto tcp {end} {port} lookup 7")


@contextlib.contextmanager
def slow_network(round_trip: float) -> Iterator[Network]:
    """`round_trip` is in seconds."""
    libc = ctypes.CDLL(None, use_errno=True)
    with contextlib.ExitStack() as stack:
        home = stack.enter_context(Path("/proc/thread-self/ns/net").open())
        if libc.unshare(CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "can't make a network namespace; run this as root")
        stack.callback(libc.setns, home.fileno(), CLONE_NEWNET)
        tun = stack.enter_context(Path("/dev/net/tun").open("r+b", buffering=0))
        fcntl.ioctl(tun, TUNSETIFF, struct.pack("16sH22x", b"slow", IFF_TUN | IFF_NO_PI))
        for name, value in SETTINGS.items():
            Path("/proc/sys/net/ipv4", name).write_text(value)
        _ip("link set lo up")
        _ip(f"link set slow mtu {MTU} txqueuelen 10000 up")
        _ip(f"route change local 127.0.0.1 dev lo table local {WINDOW}")
        _ip(f"route add 127.0.0.1 dev slow src 127.0.0.1 table 7 {WINDOW}")
        _ip("rule add priority 100 lookup local")  # after the detours, not before all else
        _ip("rule delete priority 0")
        relay = [sys.executable, "-P", __file__, str(tun.fileno()), str(round_trip / 2)]
        stack.enter_context(subprocess.Popen(relay, stdin=subprocess.PIPE, pass_fds=[tun.fileno()]))
        yield Network()


def _ip(command: str) -> None:
    subprocess.run(["ip", *command.split()], check=True)


def _relay(tun: int, seconds: float) -> None:
    """Ends when its standard input does, and so never outlives its parent."""
    with contextlib.suppress(OSError):  # a link doesn't wait for a free core
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    held: collections.deque[tuple[float, bytes]] = collections.deque()
    while True:
        wait = max(0, held[0][0] - time.monotonic()) if held else None
        readable, _, _ = select.select([tun, sys.stdin], [], [], wait)
        if sys.stdin in readable:
            return
        if readable:
            packet = os.read(tun, MTU)
            held.append((time.monotonic() + seconds, packet))
        while held and held[0][0] <= time.monotonic():
            os.write(tun, held.popleft()[1])


def main() -> None:
    sizes, rounds = (4 << 10, 64 << 10, 512 << 10, 2 << 20), 9

    def echo(server: socket.socket) -> None:
        with server.accept()[0] as far:
            far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for size in sizes:
                for _ in range(rounds):
                    far.sendall(far.recv(size, socket.MSG_WAITALL))

    with slow_network(0.040) as network, socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=echo, args=[server], daemon=True).start()
        with socket.create_connection(server.getsockname()) as near:
            network.delay_port(server.getsockname()[1])
            near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            print("| Bytes each way | Round trip on a 40 ms link, median | Worst |\n| --- | --- | --- |")
            for size in sizes:
                times = []
                for _ in range(rounds):
                    start = time.perf_counter()
                    near.sendall(bytes(size))
                    near.recv(size, socket.MSG_WAITALL)
                    times.append(1000 * (time.perf_counter() - start))
                print(f"| {size} | {median(times):.1f} ms | {max(times):.1f} ms |")


if __name__ == "__main__":
    _relay(int(sys.argv[1]), float(sys.argv[2])) if sys.argv[1:] else main()
