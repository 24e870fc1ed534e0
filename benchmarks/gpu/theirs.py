"""Times llama.cpp on the same file, with its own benchmark programs."""

import contextlib
import json
import shutil
import subprocess
from pathlib import Path

from benchmarks.gpu.deadline import Deadline
from benchmarks.gpu.rows import DECODE, PROMPT, SAMPLES, STREAMS, Figures

LAST_WORDS = 300  # characters


def time_llama_cpp(binaries: Path, gguf: Path, device: str, deadline: Deadline) -> Figures:
    figures = Figures("llama.cpp")
    common = ["-m", gguf, *_placement(device)]
    shape = ["-p", PROMPT.prompt, "-n", DECODE.tokens, "-r", SAMPLES, "-o", "jsonl"]
    results = _run(binaries, "llama-bench", [*common, *shape], deadline.share(0.65), figures)
    for result in results:
        figures.speeds[PROMPT if result["n_prompt"] else DECODE] = result["samples_ts"]
    if results:
        facts = (results[0].get(key) for key in ("build_commit", "backends", "gpu_info"))
        figures.notes.append("its build is " + ", ".join(str(fact) for fact in facts if fact))

    counts = ",".join([str(STREAMS.streams)] * (1 + SAMPLES))
    shape = ["-c", 2048, "-npp", STREAMS.depth, "-ntg", STREAMS.tokens, "-npl", counts]
    shape += ["--output-format", "jsonl"]
    results = _run(binaries, "llama-batched-bench", [*common, *shape], deadline, figures)
    if results:  # the first run warms up, as Ringlet's does
        figures.speeds[STREAMS] = [
            STREAMS.streams * STREAMS.tokens / run["t"] for run in results[1:] or results
        ]
    return figures


def _placement(device: str) -> list[str]:
    """Puts all of the model on the GPU with the device's number."""
    if device == "cpu":
        return ["-ngl", "0", "-dev", "none"]
    return ["-ngl", "99", "-sm", "none", "-mg", device.partition(":")[2] or "0"]


def _run(binaries: Path, name: str, arguments: list, deadline: Deadline, figures: Figures) -> list[dict]:
    """Returns the lines of JSON that the program wrote, even if it then failed or ran out of time."""
    program = shutil.which(name, path=binaries)
    if program is None:
        figures.notes.append(f"its folder has no {name}")
        return []
    try:
        done = subprocess.run([program, *map(str, arguments)], capture_output=True, timeout=deadline.left)
    except subprocess.TimeoutExpired as error:
        figures.notes.append(f"{name} ran out of time")
        return _json_lines(error.stdout or b"")
    except OSError as error:
        figures.notes.append(f"{name} can't start: {error}")
        return []
    if done.returncode:
        figures.notes.append(f"{name} failed: {done.stderr.decode(errors='replace')[-LAST_WORDS:]}")
    return _json_lines(done.stdout)


def _json_lines(output: bytes) -> list[dict]:
    found = []
    for line in output.splitlines():
        if line.startswith(b"{"):
            with contextlib.suppress(ValueError):  # the last may be cut short
                found.append(json.loads(line))
    return found
