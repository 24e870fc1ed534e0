"""A node runs the layers that its backend lacks a kernel for on another, and says so."""

import random

from tests.support.cluster import patched, ringlet
from tests.support.ggml_rows import write_random_gguf
from tests.support.models import tiny_llama

PROMPT = "".join(random.Random(0).choices("abcdefgh ", k=200))
IN_Q5 = ("blk.0.ffn_up", "blk.1.attn_q", "blk.3.ffn_down")


def test_status_names_the_layers_and_their_kv_lasts(cluster, tmp_path):
    folder = tiny_llama(tmp_path / "model", intermediate_size=96, num_hidden_layers=4)
    (tmp_path / "gguf").mkdir()
    path = tmp_path / "gguf/model.gguf"
    write_random_gguf(folder, path, lambda name: "Q5_0" if name.startswith(IN_Q5) else "Q8_0")

    def start():
        node = cluster.start("a", "--model", path, environment=patched("no-q5"))
        cluster.ready(1, "a")
        return node

    node = start()
    first = node.complete(PROMPT, 8)
    name = node.deployment()["model"]
    warning = (
        f"It runs layers 0-1, 3 of {name} on the torch backend (cpu), because core has no kernel for Q5_0"
    )
    node.wait(lambda: warning in " ".join(node.status()["nodes"][0]["warnings"]), "the warning")
    assert "layers 0-1, 3" in ringlet("status", "--url", node.url).stdout
    node.wait(lambda: len(list(node.home.glob("cache/kv-2/*/*.f"))) >= 12, "every layer's pages to be stored")
    node.stop()

    again = start().complete(PROMPT, 8)
    assert again.usage.prompt_tokens_details.cached_tokens == 192
    assert again.choices[0].text == first.choices[0].text
