"""Times llama.cpp with its own benchmark programs, which pay for no HTTP and no sampling."""

import contextlib
import json
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.common import pinned


class PeerError(SystemExit):
    """One of its programs failed. That ends a benchmark, unless it can do without the figure."""


@dataclass(frozen=True)
class Work:
    """One figure: a prompt's speed, or else that of decoding after `depth` tokens."""

    prompt: int = 0
    depth: int = 8
    tokens: int = 64
    streams: int = 1


@dataclass(frozen=True)
class LlamaCpp:
    binaries: Path
    ggufs: Path

    def model(self, precision: str) -> Path:
        return self.ggufs / f"{precision.upper()}_0.gguf"

    def run(self, program: str, cores: Sequence[int], *arguments: object) -> subprocess.CompletedProcess[str]:
        command = [*pinned(cores), self.binaries / program, "-t", len(cores), *arguments]
        result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        if result.returncode:
            raise PeerError(f"{program} failed:\n{result.stderr[-2000:]}")
        return result

    def speed(self, gguf: Path, nodes: Sequence[Sequence[int]], work: Work, settings: str) -> float:
        """With two nodes, the second is an RPC server that holds half of the layers."""
        with contextlib.ExitStack() as stack:
            common = ["-m", gguf, *settings.split()]
            if nodes[1:]:
                common += ["--rpc", stack.enter_context(self._server(nodes[1])), "-ngl", 12]
            if work.streams > 1:
                shape = ("-c", 1024, "-npp", work.depth, "-ntg", work.tokens, "-npl", work.streams)
                output = self.run(
                    "llama-batched-bench", nodes[0], *common, *shape, "--output-format", "jsonl"
                )
                result = json.loads(next(line for line in output.stdout.splitlines() if line.startswith("{")))
                return work.streams * work.tokens / result["t"]
            shape = (
                ("-p", work.prompt, "-n", 0)
                if work.prompt
                else ("-p", 0, "-n", work.tokens, "-d", work.depth)
            )
            warm_up = ("--no-warmup",) if work.prompt else ()  # it would run the whole prompt twice
            output = self.run("llama-bench", nodes[0], *common, *shape, *warm_up, "-r", 1, "-o", "json")
            return json.loads(output.stdout)[0]["avg_ts"]

    @contextlib.contextmanager
    def _server(self, cores: Sequence[int]) -> Iterator[str]:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        program = next(self.binaries.glob("*rpc-server"))
        command = [*pinned(cores), program, "-t", str(len(cores)), "-H", "127.0.0.1", "-p", str(port)]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
            try:
                for _ in range(200):
                    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                        break
                    time.sleep(0.05)
                yield f"127.0.0.1:{port}"
            finally:
                server.kill()
