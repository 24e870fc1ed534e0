"""A group's logits are one node's, bit for bit."""

import itertools
import random
from dataclasses import replace

import pytest
import torch

from engines.batch import LoraWeight
from engines.errors import ModelError
from engines.groups import Share
from engines.precision import AS_STORED, GgufType, Precision, storage_precision
from engines.select import division_of, member_engine, open_model
from tests.support.families import FAMILIES, family_model
from tests.support.ggml_rows import write_random_gguf
from tests.support.groups import ThreadGroup
from tests.support.shards import Folder, Model, Ring, convert_whole, core_backend, load_shard, span

TOKENS = random.Random(0).choices(range(256), k=37)
SHARES = ((5, 3), (2, 7, 4))
REFUSED = {"gemma4": "its layers share state", "gemma4 inputs alone": "each of its layers reads the tokens"}
ROPE_VARIANTS = {"llama linear", "llama dynamic", "llama 3", "llama yarn", "llama tuned yarn"}


def logits(ring):
    """A chunk without logit rows, one with some, and a single token."""
    ring.run(TOKENS[:20], span(0, 20, wanted=0))
    return torch.cat([ring.run(TOKENS[20:36], span(20, 16, wanted=3)), ring.run(TOKENS[36:], span(36, 1))])


def check(model, shares=SHARES, **options):
    expected = logits(model.ring(core_backend(), **options))
    for sizes in shares:
        assert logits(Ring([ThreadGroup(model, sizes, **options)])).equal(expected), sizes


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - REFUSED.keys() - ROPE_VARIANTS))
def test_every_family(tmp_path, family):
    check(Model(family_model(tmp_path, family), Precision.Q4))


@pytest.mark.parametrize("family", ["llama biases", "mixtral"])
@pytest.mark.parametrize("precision", [Precision.F32, Precision.BF16, Precision.Q8])
def test_every_precision(tmp_path, family, precision):
    check(Model(family_model(tmp_path, family), precision))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A mixture of experts whose rows are whole super-groups."""
    shape = {"hidden_size": 256, "intermediate_size": 256, "num_local_experts": 3, "head_dim": 64}
    return family_model(tmp_path_factory.mktemp("wide"), "mixtral", num_hidden_layers=1, **shape)


@pytest.mark.parametrize("kind", GgufType)
def test_every_gguf_type(wide, tmp_path, kind):
    write_random_gguf(wide, tmp_path / "model.gguf", lambda name: kind)
    opened = open_model("model", Folder(tmp_path))
    check(Model(tmp_path, storage_precision(opened.kept_as[-1]), opened.engine))


def test_a_gguf_that_mixes_types_in_one_matrix(tmp_path_factory, tmp_path):
    shape = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 2}
    folder = family_model(tmp_path_factory.mktemp("dense"), "llama", **shape)
    kinds = itertools.cycle(GgufType)
    write_random_gguf(folder, tmp_path / "model.gguf", lambda name: next(kinds))
    check(Model(tmp_path, AS_STORED, open_model("model", Folder(tmp_path)).engine))


def test_more_members_than_kv_heads_or_experts_with_kv_in_q8(tmp_path):
    check(Model(family_model(tmp_path, "mixtral"), Precision.Q8), [(1, 9, 1, 2, 3, 1, 1, 5)], q8_kv=True)


def test_groups_and_single_stages_mix(tmp_path):
    model = Model(family_model(tmp_path, "llama tied"), Precision.Q4)
    single = load_shard(model.engine, range(1, 2), model.part, model.precision, 64, core_backend())
    ring = Ring([ThreadGroup(model, (1, 2), range(1)), single, ThreadGroup(model, (3, 1, 1), range(2, 4))])
    assert logits(ring).equal(logits(model.ring(core_backend())))


def test_adapters(tmp_path):
    model = Model(family_model(tmp_path, "llama odd sizes"), Precision.Q8)
    sites = model.engine.config.lora_sites[0]
    torch.manual_seed(0)
    part = {}
    for module in (
        "self_attn.q_proj",
        "self_attn.v_proj",
        "self_attn.o_proj",
        "mlp.up_proj",
        "mlp.down_proj",
    ):
        part[f"{module}.a"] = torch.randn(3, sites[module].inputs)
        part[f"{module}.b"] = torch.randn(sites[module].outputs, 3)
        part[f"{module}.scale"] = torch.tensor(0.1)
    alone = model.ring(core_backend())
    group = ThreadGroup(model, SHARES[1])
    for shard in (*alone, *group.members):
        shard.adapters.hold("a", shard.adapters.prepare([(0, part), (3, part)]))
    adapted = replace(span(0, 9, wanted=2), mix=(LoraWeight("a", 0.7),))
    expected = alone.run(TOKENS[:9], adapted)
    assert Ring([group]).run(TOKENS[:9], adapted).equal(expected)
    assert not alone.run(TOKENS[:9], span(0, 9, wanted=2)).equal(expected)


def test_a_member_reads_only_its_share(tmp_path, monkeypatch):
    folder = family_model(tmp_path, "llama tied", hidden_size=256, intermediate_size=512, num_hidden_layers=1)
    engine = Model(folder, Precision.Q4).engine
    member = member_engine(engine, Share((3, 1), 1))
    lengths = []
    read = Folder.read
    monkeypatch.setattr(
        Folder, "read", lambda *args, **named: lengths.append(args[3]) or read(*args, **named)
    )
    convert_whole(member, "layer-0", Precision.Q4)
    own = sum(lengths)
    convert_whole(engine, "layer-0", Precision.Q4)
    assert own / (sum(lengths) - own) == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize("family", REFUSED)
def test_a_model_that_no_group_can_divide_says_why(tmp_path, family):
    engine = Model(family_model(tmp_path, family), Precision.Q8).engine
    assert division_of(engine).refusal == REFUSED[family]
    with pytest.raises(ModelError, match=REFUSED[family]):
        member_engine(engine, Share((1, 1), 0))
