"""The programs that Ringlet is compared with, and the settings that each may try."""

import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from benchmarks.common import spread
from benchmarks.llama_cpp import LlamaCpp, PeerError, Work

LONG_CONTEXT = 1024


class Mainline(LlamaCpp):
    name = "llama.cpp"

    def settings(self, work: Work) -> list[str]:
        return ["-fa on", "-fa off"]

    def speeds(
        self, gguf: Path, cores: Sequence[int], work: Work, settings: str, samples: int
    ) -> list[float]:
        """`llama-bench` fills the context once, and restores it for each sample."""
        if work.prompt or work.streams > 1:
            return [self.speed(gguf, [cores], work, settings) for _ in range(samples)]
        shape = ("-p", 0, "-n", work.tokens, "-d", work.depth, "-r", samples)
        output = self.run("llama-bench", cores, "-m", gguf, *settings.split(), *shape, "-o", "json")
        return json.loads(output.stdout)[0]["samples_ts"]


class Rpc(Mainline):
    """A head on the first core, and an RPC server on the others."""

    name = "llama.cpp's RPC"

    def settings(self, work: Work) -> list[str]:
        small_batches = ["-fa off -ub 64"] if work.prompt else []  # they could let both sides work at once
        return [*super().settings(work), *small_batches]

    def speeds(
        self, gguf: Path, cores: Sequence[int], work: Work, settings: str, samples: int
    ) -> list[float]:
        return [self.speed(gguf, [cores[:1], cores[1:]], work, settings) for _ in range(samples)]


class Ik(LlamaCpp):
    name = "ik_llama.cpp"

    def settings(self, work: Work) -> list[str]:
        if work.streams > 1:  # its `llama-batched-bench` takes `-rtr` with no value
            return ["-rtr -fa 1", "-rtr -fa 0", "-fa 1"]
        repacked = ["-rtr 1 -fa 1", "-rtr 1 -fa 0"]
        return repacked if work.depth > LONG_CONTEXT else [*repacked, "-rtr 0 -fa 1"]

    def speeds(
        self, gguf: Path, cores: Sequence[int], work: Work, settings: str, samples: int
    ) -> list[float]:
        """Its `llama-bench` would fill the context for each sample, so it takes one that is as long as all."""
        common = ("-m", gguf, *settings.split())
        if work.streams > 1:
            return [self._throughput(cores, common, work) for _ in range(samples)]
        shape = (
            ("-p", work.prompt) if work.prompt else ("-p", 0, "-gp", f"{work.depth},{samples * work.tokens}")
        )
        output = self.run("llama-bench", cores, *common, *shape, "-n", 0, "-r", 1, "-o", "json")
        return json.loads(output.stdout)[0]["samples_ts"]

    def _throughput(self, cores: Sequence[int], common: Sequence[object], work: Work) -> float:
        shape = ("-c", 1024, "-npp", work.depth, "-ntg", work.tokens, "-npl", work.streams)
        output = self.run("llama-batched-bench", cores, *common, *shape)
        *_, last = (line for line in (output.stdout + output.stderr).splitlines() if line.startswith("|"))
        seconds = float(last.strip("|").split("|")[-2])
        return work.streams * work.tokens / seconds


Peer = Mainline | Ik


@dataclass
class Entrant:
    """A peer in one row."""

    peer: Peer
    cores: Sequence[int]
    settings: list[str]  # the first round keeps the best
    speeds: list[float] = field(default_factory=list)

    def take_turn(
        self, gguf: Path, work: Work, samples: int = 1, after_each: Callable[[], None] = lambda: None
    ) -> None:
        results = {}
        for settings in self.settings:
            try:
                results[settings] = self.peer.speeds(gguf, self.cores, work, settings, samples)
            except PeerError as error:
                print(f"{self.peer.name} {settings} is left out for {gguf.name}: {error}", file=sys.stderr)
                continue
            print(f"  {self.peer.name} {settings}: {spread(results[settings])}", file=sys.stderr)
            after_each()
        self.settings = sorted(results, key=lambda settings: median(results[settings]))[-1:]
        if results:
            self.speeds += results[self.settings[0]]

    def __str__(self) -> str:
        return f"{spread(self.speeds)}, `{self.settings[0]}`" if self.settings else "Fails"
