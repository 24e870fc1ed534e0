"""Every native family on every backend, against the oracle's logits."""

import functools
import random
from dataclasses import replace

import pytest
import torch

from engines.adapters.peft import Peft
from engines.backends.tensors import to_hidden_states
from engines.batch import Batch, ImageRows, LoraWeight
from engines.capabilities import Bidirectional
from engines.offload.cache import ExpertCache
from engines.precision import Precision
from tests.support.adapters import random_adapter
from tests.support.conformance import ORACLE, assert_rows_close, noise, require, tolerance_of
from tests.support.families import FAMILIES, family_model
from tests.support.models import VOCAB
from tests.support.shards import Folder, Model, Ring, core_backend, load_shard, span

POOL = 12
PAGES = [[9, 2, 7, 4], [0, 11], [5, 3]]  # by slot
SLACK = 4  # Errors add up over a model's layers.


def own(slot, position, count, **settings):
    return span(position, count, PAGES[slot], slot=slot, **settings)


def frames(*batches):
    """Gives each list of spans its tokens."""
    rng = random.Random(0)
    made = [Batch(tuple(spans)) for spans in batches]
    return [(rng.choices(range(VOCAB), k=batch.rows), batch) for batch in made]


# A prompt in chunks, past every window and RoPE threshold, and then others beside it.
CHAT = frames(
    [own(0, 0, 23, wanted=0, length=47)],
    [own(0, 23, 24, wanted=3, length=47), own(1, 0, 15, wanted=2)],
    [own(0, 47, 1), own(2, 0, 4, wanted=1), own(1, 15, 1)],
    [own(0, 48, 1), own(1, 16, 1), own(2, 4, 1)],
    [own(2, 5, 1), own(0, 49, 1), own(1, 17, 1)],
)
# Frames of one shape, with other tokens, positions and pages.
STEPS = frames(
    [own(0, 0, 14)],
    [own(1, 0, 14)],
    *([own(slot, position, 1)] for position in range(14, 19) for slot in (0, 1)),
    *([own(2, position, 1)] for position in range(3)),
)


def run(ring, tokens, batch):
    hidden = tokens
    for shard in ring:
        hidden = shard.forward(hidden, batch)
        batch = replace(batch, images=batch.images and batch.images.after(len(shard.layers)))
    return torch.from_numpy(ring[0].logits(hidden)) if hidden.rows else torch.empty(0)


def answer(ring, script=CHAT):
    return [run(ring, *frame) for frame in script]


class Case:
    """A tiny model, and the oracle's logits for it."""

    def __init__(self, folder, precision):
        self.folder = folder
        self.model = Model(folder, precision)
        self.exact = precision is Precision.F32
        self.cuts = self.model.engine.config.cuts[-1:]
        self._expected = {}

    def ring(self, *backends, **options):
        require(backends[0], self.model.precision)
        return self.model.ring(*backends, pages=POOL, **options)

    def expected(self, scenario):
        if scenario not in self._expected:
            self._expected[scenario] = scenario(self.ring(ORACLE))
        return self._expected[scenario]

    def assert_close(self, backend, actual, expected, exact=True):
        """Rounding may change a router's choice, and with it a row. So there, most rows must be close."""
        exact = exact and self.exact
        routes = self.model.engine.footprint(self.model.precision, 1, "core").least_cache > 0
        share = 0.5 if routes and not (exact and backend.device == "cpu") else 1
        if share < 1 and all(len(each) == 1 for each in expected[2:]):
            actual = [torch.cat(actual)]
            expected = [torch.cat(expected)]
        assert_rows_close(actual, expected, SLACK * tolerance_of(backend, exact), share)

    def assert_conforms(self, backend, ring, scenario=answer):
        self.assert_close(backend, scenario(ring), self.expected(scenario))


@pytest.fixture(scope="module")
def case_of(tmp_path_factory):
    @functools.cache
    def folder_of(family):
        return family_model(tmp_path_factory.mktemp("family"), family)

    return functools.cache(lambda family, precision=Precision.F32: Case(folder_of(family), precision))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_whole_and_split(backend, case_of, family):
    case = case_of(family)
    case.assert_conforms(backend, case.ring(backend))
    case.assert_conforms(backend, case.ring(backend, cuts=case.cuts))
    pair = (backend, core_backend())
    for first, second in (pair, pair[::-1]):
        case.assert_conforms(backend, case.ring(first, second, cuts=case.cuts))


@pytest.mark.parametrize("precision", [Precision.BF16, Precision.Q8, Precision.Q4])
@pytest.mark.parametrize(
    "family", ["llama", "llama odd sizes", "gemma4", "gpt_oss", "deepseek_v3", "qwen3_5_moe"]
)
def test_a_family_below_f32(backend, case_of, family, precision):
    case = case_of(family, precision)
    case.assert_conforms(backend, case.ring(backend))
    case.assert_conforms(backend, case.ring(backend, core_backend(), cuts=case.cuts))


@pytest.mark.parametrize("family", ["llama", "gemma3", "deepseek_v3"])
def test_kv_in_q8(backend, case_of, family):
    case = case_of(family)
    case.assert_close(backend, answer(case.ring(backend, q8_kv=True)), case.expected(answer), exact=False)


def with_window_pages(ring):
    def moved(each):
        return replace(each, window_pages=(each.pages * 5 + 3) % 17)

    return answer(ring, [(tokens, Batch(tuple(map(moved, batch.spans)))) for tokens, batch in CHAT])


def test_windowed_layers_with_a_pool_of_their_own(backend, case_of):
    case = case_of("gemma3")
    case.assert_close(backend, with_window_pages(case.ring(backend, window_pages=17)), case.expected(answer))


def stepped(ring):
    return answer(ring, STEPS)


@pytest.mark.parametrize("family", ["llama", "gemma4", "gpt_oss", "deepseek_v3", "qwen3_next"])
def test_frames_of_one_shape_keep_nothing_of_each_other(backend, case_of, family):
    case = case_of(family)
    case.assert_conforms(backend, case.ring(backend), stepped)


def test_models_take_turns(backend, case_of, tmp_path):
    """Two differ only in their weights, and two only in their KV. One is dropped, and another takes its place."""
    llama = case_of("llama")
    twin = Case(family_model(tmp_path, "llama", initializer_range=0.1), Precision.F32)
    cases = [llama, twin, case_of("llama linear"), case_of("qwen3_5")]
    rings = [case.ring(backend) for case in cases]
    rings.append(llama.ring(backend))
    results = [[] for _ in cases]
    for tokens, batch in STEPS:
        for index, own_results in enumerate(results):
            own_results.append(run(rings[index], tokens, batch))
        run(rings[-1], [0] * batch.rows, batch)
    for case, actual in zip(cases, results, strict=True):
        case.assert_close(backend, actual, case.expected(stepped))
    rings.clear()
    backend.release_memory()
    twin.assert_conforms(backend, twin.ring(backend), stepped)


@functools.cache
def adapters_of(case):
    return {
        key: Peft(Folder(random_adapter(case.folder, case.folder / key, seed, r=rank)))
        for key, seed, rank in [("first", 1, 8), ("second", 2, 8), ("third", 3, 3)]
    }


@functools.cache
def with_adapters(case):
    """Each sequence has its own mix or none, and then single tokens take turns with adapters of one shape."""
    first, second, third = (LoraWeight(key, 0.7) for key in adapters_of(case))

    def mixed(script, *mixes):
        return [
            (tokens, Batch(tuple(replace(s, mix=mixes[s.slot]) for s in b.spans))) for tokens, b in script
        ]

    def scenario(ring):
        for shard in ring:
            for key, peft in adapters_of(case).items():
                parts = ((layer, peft.part(layer)) for layer in peft.layers if layer in shard.layers)
                shard.adapters.hold(key, shard.adapters.prepare(parts))
        script = mixed(CHAT, (first, third), (), (second,)) + mixed(STEPS[:6], (first,), (second,))
        return answer(ring, script)

    return scenario


@pytest.mark.parametrize(
    ("family", "precision"),
    [("llama", Precision.F32), ("llama odd sizes", Precision.F32), ("qwen2", Precision.Q8)],
)
def test_adapters(backend, case_of, family, precision):
    case = case_of(family, precision)
    case.assert_conforms(backend, case.ring(backend, cuts=case.cuts), with_adapters(case))


@pytest.mark.parametrize(
    ("family", "precision"),
    [
        *((each, Precision.F32) for each in ("mixtral", "gpt_oss", "deepseek_v3", "gemma4 moe")),
        ("qwen3_next", Precision.Q8),
    ],
)
def test_offloaded_experts(backend, case_of, family, precision):
    require(backend, precision)
    case = case_of(family, precision)
    engine = case.model.engine
    cache = ExpertCache(engine.footprint(precision, 64, backend.name).least_cache)
    shard = load_shard(engine, range(engine.layers), case.model.part, precision, POOL, backend, cache)
    case.assert_conforms(backend, Ring([shard]))
    assert cache.misses


@functools.cache
def with_images(bidirectional, has_places):
    """Two sequences each have five tokens, an image of 4 by 6 rows, and more tokens."""

    def features(seed):
        return to_hidden_states(noise(24, 64, seed=seed) / 4)

    def placed(each, places):
        return replace(each, places=tuple(places)) if has_places else each

    script = []
    for slot, columns in enumerate([6, 4]):
        grid = [number for row in range(24) for number in (5, *divmod(row, columns))]
        image = placed(replace(own(slot, 5, 24), bidirectional=bidirectional), grid)
        text, both, after = frames(
            [own(slot, 0, 5)], [own(2, slot, 1), image], [placed(own(slot, 29, 2), [11, 0, 0, 12, 0, 0])]
        )
        rows = ImageRows(tuple(range(1, 25)), features(slot), (features(slot + 2), features(slot + 4)))
        script += [text, (both[0], replace(both[1], images=rows)), after]
    return functools.partial(answer, script=script)


@pytest.mark.parametrize(
    ("family", "bidirectional", "has_places"),
    [
        ("llama", Bidirectional.NONE, False),
        ("gemma3", Bidirectional.ALL, False),
        ("gemma4", Bidirectional.WINDOWED, False),
        ("qwen3_5", Bidirectional.NONE, True),
    ],
)
def test_image_rows(backend, case_of, family, bidirectional, has_places):
    case = case_of(family)
    case.assert_conforms(backend, case.ring(backend, cuts=[1]), with_images(bidirectional, has_places))
