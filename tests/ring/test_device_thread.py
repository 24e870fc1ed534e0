"""torch aborts if two threads use MPS, and MLX's arrays can't cross threads."""

import shutil

from tests.support.adapters import random_adapter
from tests.support.cluster import patched
from tests.support.vision import openai_message, picture, seeing_model


def test_one_thread_measures_loads_and_runs_everything(cluster, tiny, tmp_path):
    notes = tmp_path / "threads"
    draft = shutil.copytree(tiny, tmp_path / "draft")
    adapter = random_adapter(tiny, tmp_path / "adapter")
    flags = ["--kernels", "torch", "--placement", "auto", "--model", f"{tiny}:f32"]
    flags += ["--draft", f"{draft}:q8", "--adapter", f"tuned={adapter}"]
    node = cluster.start("a", *flags, environment=patched("threads", THREADS=str(notes)))
    node.wait(lambda: "drafts for tiny" in node.log, "the draft")
    node.complete("A ring passes each frame on. " * 3, 30)
    node.complete("A ring", 3, model="tuned")
    assert node.deployment()["guessed"]

    seer = seeing_model(tmp_path / "seer", "qwen3_vl")
    assert node.call("/cluster/load", {"model": f"{seer}:f32"})[0] == 200
    message = openai_message(picture(30, 30), "What is it?")
    node.openai.chat.completions.create(model="seer", messages=[message], max_tokens=2)
    node.stop()

    threads, uses = zip(*map(str.split, notes.read_text().splitlines()), strict=True)
    assert set(threads) == {"compute-cpu"}
    assert {"__init__", "measure", "low_ranks", "attention()", "read_page", "release_memory"} <= set(uses)
