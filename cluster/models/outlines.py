"""Enough of each recommended chat model's shape for the planner to place it before any of its files is read."""

from dataclasses import dataclass, replace

from cluster.models.recommended import Recommended
from cluster.models.search import Q4_BYTES, Q8_BYTES
from topology.backends import STORAGE_BACKEND
from topology.estimates import LEAST_BEYOND_BYTES
from topology.settling import LEAST_CONTEXT
from topology.state import FALLBACK_BACKEND, PAGE_TOKENS, Cost, LoadOptions, Model

KV_BYTES = 4  # a key's value and a value's, in f16


@dataclass(frozen=True, kw_only=True)
class Outline:
    layers: int
    width: int
    vocabulary: int
    kv_width: int  # KV heads times their size
    tied: bool  # the embedding is also the output matrix
    kv_share: float = 1  # of the layers, those that have KV
    mxfp4: bool = False  # its experts keep their 4.25 bits on the C core


OUTLINES = {
    "qwen3.5:9b": Outline(layers=32, width=4096, vocabulary=248320, kv_width=1024, tied=False, kv_share=0.25),
    "qwen3.5:4b": Outline(layers=32, width=2560, vocabulary=248320, kv_width=1024, tied=True, kv_share=0.25),
    "qwen3:8b": Outline(layers=36, width=4096, vocabulary=151936, kv_width=1024, tied=False),
    "qwen3-coder:30b": Outline(layers=48, width=2048, vocabulary=151936, kv_width=512, tied=False),
    "gpt-oss:20b": Outline(layers=24, width=2880, vocabulary=201088, kv_width=512, tied=False, mxfp4=True),
    "gemma3:4b": Outline(layers=34, width=2560, vocabulary=262144, kv_width=1024, tied=True),
    "llama3.2:3b": Outline(layers=28, width=3072, vocabulary=128256, kv_width=1024, tied=True),
    "granite3.1-moe:1b": Outline(layers=24, width=1024, vocabulary=49155, kv_width=512, tied=True),
    "smollm2:1.7b": Outline(layers=24, width=2048, vocabulary=49152, kv_width=2048, tied=True),
    "smollm2:360m": Outline(layers=32, width=960, vocabulary=49152, kv_width=320, tied=True),
    "smollm2:135m": Outline(layers=30, width=576, vocabulary=49152, kv_width=192, tied=True),
}


def outlined_model(entry: Recommended, placement: str) -> Model:
    """Returns a record that can be planned but not loaded, at the least context that a load would choose."""
    outline = OUTLINES[entry.short_name]
    is_gguf = ":" in entry.name
    precision = "q4" if is_gguf else "q8"
    parameter_bytes = Q4_BYTES if is_gguf else Q8_BYTES
    output = outline.vocabulary * outline.width
    head = output if outline.tied else 2 * output
    in_layers = entry.billions * 1e9 - head
    read_in_layers = entry.active_billions * 1e9 - output if entry.active_billions else in_layers
    cost = Cost(
        precision=precision,
        backend=FALLBACK_BACKEND,
        layer=round(parameter_bytes * in_layers / outline.layers),
        head=round(parameter_bytes * head),
        page=round(PAGE_TOKENS * KV_BYTES * outline.kv_width * outline.kv_share),
        working=LEAST_BEYOND_BYTES,
        layer_read=round(parameter_bytes * read_in_layers / outline.layers),
        head_read=round(parameter_bytes * output),
    )
    core_bytes = Q4_BYTES if outline.mxfp4 else parameter_bytes
    on_core = replace(
        cost,
        backend=STORAGE_BACKEND,
        layer=round(core_bytes * in_layers / outline.layers),
        layer_read=round(core_bytes * read_in_layers / outline.layers),
    )
    return Model(
        name=entry.short_name,
        folder="",
        revision="",
        files=(),
        engine="native",
        layers=outline.layers,
        max_context=LEAST_CONTEXT,
        own_precision=precision,
        costs=(on_core, cost),
        ask=LoadOptions(placement=placement),
    )
