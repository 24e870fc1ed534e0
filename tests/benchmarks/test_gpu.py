"""The GPU benchmark's parts, at tiny sizes. Others run it on machines that we never see."""

import functools
import os
import re
import sys
from dataclasses import replace

import pytest

from benchmarks import random_ggufs
from benchmarks.gpu import checks, models, ours
from benchmarks.gpu.checks import Checked, check_all, worth_timing
from benchmarks.gpu.comparison import compare
from benchmarks.gpu.deadline import Deadline
from benchmarks.gpu.models import MODELS, RandomModel, choose_layers
from benchmarks.gpu.report import checks_section
from benchmarks.gpu.rows import PROMPT
from benchmarks.gpu.theirs import time_llama_cpp
from engines.backends.interface import Measurement

GIB = 1 << 30
TINY = {"vocab_size": 512, "width": 256, "inner": 256, "heads": 2, "kv_heads": 1}
MIXTURE = RandomModel("tiny", functools.partial(random_ggufs.qwen3_30b, **TINY, experts=12), all_layers=2)
PROMPT_LINE = '{"n_prompt": 512, "samples_ts": [90, 100, 110], "build_commit": "abc", "backends": "CPU"}'


def passed(backend="core", device="cpu", rate=1e12, budget=80 * GIB):
    return Checked(backend, device, (), budget=budget, speed=Measurement(rate, rate, rate, 20 * rate))


def program(folder, name, source):
    (folder / name).write_text(f"#!{sys.executable}\n{source}")
    (folder / name).chmod(0o755)


def abort(*_):
    os.write(2, b"GGML_ASSERT(false) failed\n")
    os._exit(134)


def test_a_device_is_checked_in_a_child_and_a_crash_is_reported(monkeypatch):
    [core] = check_all(Deadline.after(600), "core", None)
    assert core.speed and core.budget
    assert re.search(r"\| core \| cpu \|.*\| Passes \|", checks_section([core]))
    monkeypatch.setattr(checks, "examine", abort)
    assert "GGML_ASSERT" in checks_section(check_all(Deadline.after(600), "core", None))
    assert "no time" in checks_section(check_all(Deadline.after(0), "core", None))


def test_each_backends_fastest_gpu_is_timed_if_it_beats_the_cpu():
    cpu = passed(rate=3e10)
    best = [passed("ggml", "cuda:1", 9e11), passed("torch", "cuda:1", 4e11)]
    slow = passed("ggml", "vulkan:0", 1e8)
    broken = Checked("mlx", "mps", ("its matmul gives a wrong result",))
    assert worth_timing([cpu, broken, passed("ggml", "cuda:0", 5e11), slow, *best[::-1]]) == best
    assert worth_timing([slow, cpu]) == [cpu]
    assert worth_timing([slow]) == [slow]
    assert worth_timing([broken]) == []


def test_the_files_have_the_real_models_sizes():
    sizes = [sum(tensor.nbytes for tensor in model.shapes(model.all_layers).tensors) for model in MODELS]
    assert sizes == pytest.approx([4.92e9, 18.6e9], rel=0.01)


@pytest.mark.parametrize(
    ("target", "seconds", "disk", "limit"),
    [
        (passed("ggml"), 1000, 200, ""),
        (passed("ggml", budget=8 * GIB), 1000, 200, "memory"),
        (passed("ggml"), 1000, 20, "disk"),
        (passed("ggml"), 100, 200, "convert"),
        (passed("ggml", rate=3e9), 1000, 200, "speed"),
    ],
)
def test_a_model_has_fewer_layers_where_it_must(monkeypatch, target, seconds, disk, limit):
    monkeypatch.setattr(models, "_conversion_seconds_a_byte", lambda: 2e-9)
    layers, reason = choose_layers(MODELS[1], target, seconds, disk * GIB)
    assert 1 < layers < 48 and limit in reason if limit else (layers, reason) == (48, "")


def test_a_model_is_timed_over_http_beside_llama_cpp_and_then_deleted(tmp_path):
    program(tmp_path, "llama-bench", f"print({PROMPT_LINE!r})")
    program(tmp_path, "llama-batched-bench", 'print(\'{"t": 9}\\n{"t": 2}\')')
    section = compare(MIXTURE, [passed()], tmp_path, tmp_path, Deadline.after(500))
    assert "2 of 2 layers" in section
    assert re.search(r"\| Ringlet, core on cpu \| \d[^|x]+ \| \d[^|]+x \| \d[^|]+x \|", section), section
    assert "| llama.cpp | No figure | 100.0 (90.0-110.0) | 256.0 |" in section
    assert sorted(path.name for path in tmp_path.iterdir()) == ["llama-batched-bench", "llama-bench"]


def test_a_peer_that_fails_keeps_the_figures_that_it_gave(tmp_path):
    program(tmp_path, "llama-bench", f"print({PROMPT_LINE!r}); exit('out of memory')")
    figures = time_llama_cpp(tmp_path, tmp_path / "model.gguf", "cuda:1", Deadline.after(500))
    assert figures.speeds == {PROMPT: [90, 100, 110]}
    assert "out of memory" in figures.notes[0]
    assert "no llama-batched-bench" in figures.notes[-1]


def test_every_step_ends_at_its_deadline(tmp_path, monkeypatch):
    gguf = tmp_path / "model.gguf"
    program(tmp_path, "llama-bench", "import time; time.sleep(9999)")
    assert "ran out of time" in time_llama_cpp(tmp_path, gguf, "cpu", Deadline.after(0.1)).notes[0]
    monkeypatch.setattr(ours, "LEAST_SECONDS", 0)
    figures = ours.time_ringlet(gguf, tmp_path / "home", passed(), Deadline.after(0.1))
    assert figures.notes == ["loading ran out of time"]
    late = compare(replace(MIXTURE, all_layers=1), [passed()], None, tmp_path, Deadline.after(0))
    assert "could not be written" in late
