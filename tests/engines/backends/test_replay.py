"""Frames that run on an earlier frame's graph, against the same frames through the decoder's layers."""

import functools
import gc
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from engines.adapters.peft import Peft
from engines.backends import replay
from engines.batch import Batch, LoraWeight, Save
from engines.native.layer import DecoderLayer
from engines.offload.cache import ExpertCache
from engines.precision import Precision
from tests.support.adapters import random_adapter
from tests.support.backends import BACKENDS, opened
from tests.support.conformance import assert_rows_close, noise, put, tolerance_of
from tests.support.families import family_model
from tests.support.models import VOCAB
from tests.support.shards import Folder, Model, Ring, span

SLOTS = 3
SLOT_PAGES = 20
POOL = SLOTS * SLOT_PAGES
CELLS = 10
MIXES = [(), (), (("a", 0.7),), (("b", 0.7),), (("a", -0.4),), (("a", 0.5), ("b", 1.0))]


def require_mlx_compile():
    if not shutil.which("g++"):
        pytest.skip("MLX's CPU device ignores `mx.compile` without g++")
    return pytest.importorskip("mlx.core")


@pytest.fixture(params=[case for case in BACKENDS if case.values[0][0] in ("ggml", "mlx")])
def backend(request):
    if request.param == ("mlx", "cpu"):
        require_mlx_compile()
    return opened(*request.param)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda family: family_model(tmp_path_factory.mktemp("family"), family))


@pytest.fixture(scope="module")
def model_of(folder_of):
    return functools.cache(lambda family: Model(folder_of(family), Precision.F32))


@pytest.fixture(scope="module")
def pefts(folder_of, tmp_path_factory):
    """Three adapters of one shape."""
    folders = [random_adapter(folder_of("llama"), tmp_path_factory.mktemp("lora"), seed) for seed in range(3)]
    return [Peft(Folder(folder)) for folder in folders]


@pytest.fixture
def layer_calls(monkeypatch):
    calls = []
    real = DecoderLayer.__call__

    def counted(*arguments):
        calls.append(None)
        return real(*arguments)

    monkeypatch.setattr(DecoderLayer, "__call__", counted)
    return calls


class Twins:
    """Two rings of one model, of which only the first replays."""

    def __init__(self, model, backend, layer_calls, **options):
        self.replaying = model.ring(backend, pages=POOL, **options)
        self.plain = Ring(replace(shard, replay=None) for shard in model.ring(backend, pages=POOL, **options))
        self.replays = 0
        self._layer_calls = layer_calls
        self._tolerance = tolerance_of(backend, exact=not options.get("q8_kv"))
        self._rng = random.Random(0)

    def run(self, *spans):
        tokens = self._rng.choices(range(VOCAB), k=Batch(spans).rows)
        self._layer_calls.clear()
        actual = self.replaying.run(tokens, *spans)
        if not self._layer_calls:
            self.replays += 1
        assert_rows_close([actual], [self.plain.run(tokens, *spans)], self._tolerance)

    def decode(self, positions, **fields):
        for position in positions:
            self.run(replace(span(position, 1), **fields))

    def hold(self, key, peft):
        for shard in (*self.replaying, *self.plain):
            parts = ((layer, peft.part(layer)) for layer in peft.layers if layer in shard.layers)
            shard.adapters.hold(key, shard.adapters.prepare(parts))


class Traffic:
    """Sequences that start, decode, verify drafts and move between cells at random."""

    def __init__(self, seed, mixes=((),)):
        self._rng = random.Random(seed)
        self._mixes = [tuple(LoraWeight(*share) for share in mix) for mix in mixes]
        self._pages = self._rng.sample(range(POOL), POOL)
        self._positions = [0] * SLOTS
        self._cells = list(range(SLOTS))
        self._counts = [1]

    def next_spans(self):
        """Frames come in stretches of one shape, whose rows belong to other sequences each time."""
        rng = self._rng
        if rng.random() < 0.15:
            self._counts = rng.choice([[1], [1, 1], [1, 3], [3, 1], [1, 2, 1]])
        slots = rng.sample(range(SLOTS), len(self._counts))
        unused = [cell for cell in range(CELLS) if cell not in self._cells]
        rng.shuffle(unused)
        mix = rng.choice(self._mixes)
        return [self._span(slot, count, unused, mix) for slot, count in zip(slots, self._counts, strict=True)]

    def _span(self, slot, count, unused_cells, mix):
        rng = self._rng
        if rng.random() < 0.02:
            self._positions[slot] = 0
        position = self._positions[slot]
        wanted = None
        if position == 0 and rng.random() < 0.7:
            count = rng.choice([13, 30])
            wanted = rng.choice([0, 1])
        end = position + count
        source = self._cells[slot]
        if rng.random() < 0.1:
            self._cells[slot] = unused_cells.pop()
        snapshots = [Save(position + 1, unused_cells.pop())] if count == 3 else []
        self._positions[slot] = end
        made = span(position, count, self._pages[slot::SLOTS], wanted, slot, source=source)
        saves = (*snapshots, Save(end, self._cells[slot]))
        return replace(made, saves=saves, mix=mix if rng.random() < 0.9 else ())


@pytest.mark.parametrize(
    ("seed", "family"),
    list(
        enumerate(
            [
                "llama odd sizes",
                "ministral3",
                "gemma2",
                "gemma4",
                "phi3 longrope",
                "gpt_oss",
                "deepseek_v3",
                "qwen3_next",
            ]
        )
    ),
)
def test_random_frames_give_the_same_logits(backend, model_of, layer_calls, seed, family):
    model = model_of(family)
    twins = Twins(model, backend, layer_calls, cuts=model.engine.config.cuts[-1:] if seed % 2 else ())
    traffic = Traffic(seed)
    for _ in range(60):
        twins.run(*traffic.next_spans())
    assert twins.replays >= 10


def test_random_frames_while_adapters_change_and_memory_is_released(backend, model_of, pefts, layer_calls):
    twins = Twins(model_of("llama"), backend, layer_calls)
    twins.hold("a", pefts[0])
    twins.hold("b", pefts[1])
    traffic = Traffic(0, MIXES)
    for index in range(120):
        twins.run(*traffic.next_spans())
        if index == 50:
            backend.release_memory()
        if index == 80:
            twins.hold("a", pefts[2])
    assert twins.replays >= 10


@pytest.mark.parametrize("family", ["llama", "gemma4", "deepseek_v3", "gpt_oss", "qwen3_next"])
def test_replayed_frames_call_no_layer(backend, model_of, layer_calls, family):
    ring = model_of(family).ring(backend)
    ring.run([1] * 5, span(0, 5, wanted=1))
    for position in (5, 6):
        ring.run([position], span(position, 1))
    assert layer_calls
    layer_calls.clear()
    for position in range(7, 40):
        ring.run([position], span(position, 1))
    assert not layer_calls


@pytest.mark.parametrize("options", [{}, {"q8_kv": True}, {"window_pages": 23}], ids=str)
def test_a_context_grows_into_the_next_bucket(backend, model_of, layer_calls, options):
    twins = Twins(model_of("qwen2"), backend, layer_calls, **options)
    twins.run(span(0, 251, wanted=1))
    twins.decode(range(251, 261))
    assert 6 <= twins.replays <= 8


def test_text_after_an_image_keeps_its_own_places(backend, model_of, layer_calls):
    twins = Twins(model_of("qwen3_5"), backend, layer_calls)
    twins.run(span(0, 9, wanted=1))
    for position, place in enumerate([(), (), (), (3, 0, 0), (4, 0, 0), (5, 1, 0), (5, 0, 2), (6, 0, 0)], 9):
        twins.decode([position], places=place)
    assert twins.replays >= 4


def test_sequences_resume_from_one_snapshot_from_two_or_from_their_own_cells(backend, model_of, layer_calls):
    twins = Twins(model_of("qwen3_next"), backend, layer_calls)
    twins.run(span(0, 16, [0], slot=4), span(0, 16, [1], slot=5))
    for sources in ([4, 4], [4, 4], [4, 4], [4, 5], [5, 4], [4, 5], [5, 5], [4, 1], [0, 5], [4, 1]):
        twins.run(
            *(span(16, 1, [cell % 4, 2 + slot], slot=slot, source=cell) for slot, cell in enumerate(sources))
        )
    assert twins.replays >= 3


def test_an_adapter_is_replaced_and_dropped(backend, model_of, pefts, layer_calls):
    twins = Twins(model_of("llama"), backend, layer_calls)
    mix = (LoraWeight("a", 1),)
    for index, peft in enumerate(pefts):
        twins.hold("a", peft)
        twins.decode(range(3 * index, 3 * index + 3), mix=mix)
    assert twins.replays >= 3
    twins.replaying[0].adapters.drop("a")
    with pytest.raises(ValueError, match="does not hold the adapter"):
        twins.decode([9], mix=mix)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"pages": np.array([POOL, 1], np.int32)}, "page outside the pool"),
        ({"pages": np.array([-1, 1], np.int32)}, "page outside the pool"),
        ({"source_cell": CELLS, "saves": (Save(21, CELLS),)}, "cell outside the pool"),
    ],
    ids=["large page", "negative page", "cell"],
)
def test_a_replay_refuses_what_the_layers_would(backend, model_of, layer_calls, mistake, message):
    twins = Twins(model_of("qwen3_next"), backend, layer_calls)
    twins.run(span(0, 17, wanted=1))
    twins.decode(range(17, 20))
    layer_calls.clear()
    with pytest.raises(ValueError, match=message):
        twins.replaying.run([1], replace(span(20, 1), **mistake))
    assert not layer_calls
    twins.replays = 0
    twins.decode(range(20, 23))
    assert twins.replays == 3


def test_frames_that_fail_halfway_are_not_kept(backend, model_of, layer_calls, monkeypatch):
    """Every frame that reaches the last layer fails once."""
    twins = Twins(model_of("llama"), backend, layer_calls)
    [shard] = twins.replaying
    real = DecoderLayer.__call__

    def failing(layer, *arguments):
        if layer is shard.layers[3]:
            raise MemoryError
        return real(layer, *arguments)

    failures = 0
    for position in range(5):
        with monkeypatch.context() as patch:
            patch.setattr(DecoderLayer, "__call__", failing)
            try:
                twins.replaying.run([7], span(position, 1))
            except MemoryError:
                failures += 1
        twins.decode([position])
    assert 1 <= failures <= 2
    assert twins.replays >= 3


@pytest.mark.parametrize(
    "reach_out",
    [
        lambda ops, x, seed: ops.add(x, put(ops, noise(2, 8, seed=seed))),
        lambda ops, x, seed: ops.take_rows(x, [seed % 2, 0]),
        lambda ops, x, seed: ops.scale(x, float(ops.download_floats(ops.add(x, x))[0, 0])),
    ],
    ids=["upload", "rows", "download"],
)
def test_layers_that_use_the_host_are_never_replayed(backend, reach_out):
    ops = backend.ops
    recordings = backend.new_recordings()
    for seed in range(4):
        with recordings.frame():
            x = put(ops, noise(2, 8, seed=seed))
            [y] = recordings.run("key", [x], lambda x=x, seed=seed: [reach_out(ops, x, seed)])
        actual = torch.from_numpy(ops.download_floats(y))
        expected = reach_out(ops, put(ops, noise(2, 8, seed=seed)), seed)
        assert actual.equal(torch.from_numpy(ops.download_floats(expected)))


def test_offloaded_experts_run_their_layers(backend, model_of, layer_calls):
    twins = Twins(model_of("mixtral"), backend, layer_calls, expert_cache=ExpertCache(1 << 24))
    twins.decode(range(4))
    assert not twins.replays


def test_only_the_latest_shapes_are_kept(backend, model_of, layer_calls, monkeypatch):
    monkeypatch.setattr(replay, "KEPT_RECORDINGS", 2)
    twins = Twins(model_of("llama"), backend, layer_calls)
    for count in [1, 2, 3] * 3:
        twins.run(span(0, count))
    assert not twins.replays
    for count in [2, 3] * 2:
        twins.run(span(0, count))
    assert twins.replays >= 2


def test_layers_that_fall_back_run_each_time(backend, model_of, layer_calls, monkeypatch):
    monkeypatch.setattr(backend, "supports", lambda form: False)
    twins = Twins(model_of("llama"), backend, layer_calls)
    twins.decode(range(4))
    assert not twins.replays


@pytest.mark.parametrize("consecutive", [True, False])
def test_mlx_replays_a_long_context_only_if_it_gathers_it_anyway(model_of, layer_calls, consecutive):
    require_mlx_compile()
    ring = model_of("llama").ring(opened("mlx", "cpu"), pages=70)
    pages = range(70) if consecutive else range(69, -1, -1)
    for position in range(1100, 1103):
        layer_calls.clear()
        ring.run([1], span(position, 1, pages))
    assert bool(layer_calls) == consecutive


def test_mlx_replays_with_metals_arithmetic_and_fused_kernels(folder_of, layer_calls, monkeypatch):
    """No other test has MLX run g++. Two processes that did so at once would share half-written files."""
    mx = require_mlx_compile()
    from engines.backends.mlx import device
    from engines.backends.mlx.arithmetic import METAL_ARITHMETIC
    from engines.backends.mlx.backend import MlxBackend
    from engines.backends.mlx.fusion import disable_fusion

    monkeypatch.setattr(device, "CPU_ARITHMETIC", replace(METAL_ARITHMETIC, device=mx.cpu))
    twins = Twins(Model(folder_of("llama"), Precision.Q8), MlxBackend("cpu", 1), layer_calls, q8_kv=True)
    mx.enable_compile()
    try:
        twins.decode(range(6))
    finally:
        disable_fusion()
    assert twins.replays == 4


def test_mlx_replays_in_place_and_frees_a_dropped_shard(model_of, layer_calls):
    mx = require_mlx_compile()
    backend = opened("mlx", "cpu")
    model = model_of("llama")
    pages = 4096
    gc.collect()
    backend.release_memory()
    before = mx.get_active_memory()
    ring = model.ring(backend, pages=pages)
    loaded = mx.get_active_memory()
    pool = ring[0].states[0].arrays[0].nbytes
    mx.reset_peak_memory()
    for position in range(8):
        layer_calls.clear()
        ring.run([position], span(position, 1))
        mx.synchronize()
    assert not layer_calls
    assert mx.get_peak_memory() - loaded < pool / 2
    adapters = ring[0].adapters  # a stage's task still holds them when its plan has ended
    del ring
    backend.release_memory()
    assert mx.get_active_memory() - before < 1024
    del adapters
