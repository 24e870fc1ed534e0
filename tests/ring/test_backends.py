"""Rings that mix the C core with ggml and MLX."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer

from cluster.config.storage import write_record
from engines.backends.libraries import LIBRARIES
from tests.support.models import greedy, reference, text_of

TOKENS = 12
PROMPTS = [
    "The river ran past the mill and under the old stone bridge, where the children of the village liked to",
    "1, 2, 3, 4,",
    "def add(a, b):",
]


def needs(backend):
    return pytest.mark.skipif(
        not LIBRARIES[backend].folder(), reason=f"the extra `{backend}` is not installed"
    )


def on(backend, device="cpu"):
    return "--backend", backend, "--device", device


def backends_in_ring(node):
    status = node.status()
    backends = {each["id"]: each["devices"][0]["backend"] for each in status["nodes"]}
    return sorted(backends[stage["node_id"]] for stage in status["deployments"][0]["stages"])


@pytest.fixture
def expected(smol):
    """transformers' text after each prompt."""
    model = reference(smol)
    tokenizer = AutoTokenizer.from_pretrained(smol)
    return [tokenizer.decode(greedy(model, tokenizer.encode(prompt), TOKENS)) for prompt in PROMPTS]


def check_a_batch_and_the_cache(node, expected):
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        replies = list(pool.map(lambda prompt: node.complete(prompt, TOKENS), PROMPTS))
    assert [reply.choices[0].text for reply in replies] == expected
    again = node.complete(PROMPTS[0], TOKENS)
    assert (again.choices[0].text, again.usage.prompt_tokens_details.cached_tokens) == (expected[0], 16)


@needs("ggml")
@needs("mlx")
def test_a_ring_of_three_backends_gives_transformers_text_even_when_one_is_killed(cluster, smol, expected):
    a = cluster.start("a", "--model", f"{smol}:f32", "--context", 256, "--draft", "off", "--memory", "2G")
    b = cluster.start("b", *on("ggml"), "--memory", "1G", join="a")
    c = cluster.start("c", *on("mlx"), "--memory", "600M", join="a")
    a.wait_covered(3)
    assert backends_in_ring(a) == ["core", "ggml", "mlx"]
    check_a_batch_and_the_cache(c, expected)

    stream = c.complete(PROMPTS[0], TOKENS, stream=True)
    text = next(stream).choices[0].text
    b.process.kill()
    assert text + "".join(chunk.choices[0].text for chunk in stream) == expected[0]
    a.wait_ready(2)
    assert backends_in_ring(a) == ["core", "mlx"]
    assert a.complete(PROMPTS[1], TOKENS).choices[0].text == expected[1]


@pytest.mark.skipif(
    "vulkan" not in LIBRARIES["ggml"].gpu_apis() or "GGML_VK_VISIBLE_DEVICES" not in os.environ,
    reason="`make test-vulkan` runs it",
)
def test_a_ring_with_a_vulkan_device_gives_transformers_text(cluster, smol, expected):
    a = cluster.start("a", "--model", f"{smol}:f32", "--context", 256, "--memory", "2G")
    b = cluster.start("b", *on("ggml", "vulkan:0"), "--memory", "1G", join="a")
    b.wait(lambda: "Peers" in b.log, "its check, which compiles every shader", 600)
    a.wait_ready(2)
    assert backends_in_ring(a) == ["core", "ggml"], b.log
    check_a_batch_and_the_cache(a, expected)


@pytest.mark.parametrize("backend", [pytest.param(name, marks=needs(name)) for name in ("ggml", "mlx")])
def test_lasting_kv_is_restored_only_into_the_backend_that_wrote_it(cluster, tiny, backend):
    prompt = "".join(random.Random(0).choices("abcdefgh ", k=100))
    expected = text_of(greedy(reference(tiny), list(prompt.encode()), 4))

    def cached_tokens(name, pages_after):
        node = cluster.start("a", "--model", f"{tiny}:f32", *on(name))
        reply = node.complete(prompt, 4)
        assert reply.choices[0].text == expected
        node.wait(
            lambda: len(list(node.home.glob("cache/kv-2/*/*.f"))) >= pages_after, "its pages to be stored"
        )
        node.stop()
        return reply.usage.prompt_tokens_details.cached_tokens

    assert cached_tokens("core", pages_after=6) == 0
    assert cached_tokens(backend, pages_after=12) == 0
    assert cached_tokens(backend, pages_after=12) == 96
    assert "Checking" not in cluster["a"].log


@needs("ggml")
@pytest.mark.parametrize("first", ["old", "new"])
def test_the_last_release_shares_a_ring_with_ggml(cluster, release, tiny, first):
    """The older node coordinates. The model's record is its own, or one with costs that it doesn't know."""
    for name, digit in (("old", "1"), ("new", "2")):
        write_record(cluster.folder / name / "identities/0.json", 1, id=digit * 16)

    def start(name, *flags, **options):
        if name == "old":
            return cluster.start(name, "--memory", "1G", *flags, prefix=release.prefix, **options)
        return cluster.start(name, "--memory", "1G", *on("ggml"), *flags, **options)

    start(first, "--model", f"{tiny}:f32").wait_ready(1)
    start("new" if first == "old" else "old", join=first)
    expected = text_of(greedy(reference(tiny), list(b"Once"), 20))
    for node in cluster.ready(2, "old", "new"):
        assert node.complete("Once", 20).choices[0].text == expected
    assert backends_in_ring(cluster["new"]) == ["core", "ggml"]


@pytest.mark.parametrize("backend", [pytest.param(name, marks=needs(name)) for name in ("ggml", "mlx")])
def test_parts_are_laid_out_once_and_again_if_damaged(cluster, tiny, backend):
    def run():
        node = cluster.start("a", "--model", f"{tiny}:q8", *on(backend))
        text = node.complete("Once", 8).choices[0].text
        node.stop()
        files = sorted(node.home.glob(f"cache/weights-1/**/*.{backend}-1.safetensors"))
        return text, {file: file.stat().st_mtime_ns for file in files}

    text, written = run()
    assert len(written) == 5
    damaged, *sound = written
    damaged.write_bytes(damaged.read_bytes()[:-64] + bytes(range(64)))
    again, rewritten = run()
    assert again == text
    assert rewritten[damaged] != written[damaged]
    assert [rewritten[file] for file in sound] == [written[file] for file in sound]
