from dataclasses import replace

import pytest

from cluster.models.costs import cost_of
from engines.precision import Precision
from tests.engines.hf.support import HfModel, save_random, tiny_config
from tests.support.families import family_model
from tests.support.shards import Model
from tests.support.states import model
from topology.layers import sizes_of

F32 = Precision.F32


@pytest.mark.parametrize("kind", [Model, HfModel])
def test_both_engines_count_only_the_weights_that_a_token_reads(tmp_path, kind):
    folder = family_model(tmp_path, "mixtral", intermediate_size=96, vocab_size=320)  # 2 of 5 experts
    footprint = kind(folder, F32).engine.footprint(F32, 16, "core")
    expert = 4 * 3 * 64 * 96
    assert {layer.weights - layer.read for layer in footprint.layers} == {3 * expert}
    assert footprint.head_read == 4 * 64 * (320 + 1)


def test_an_answer_reads_no_encoder_and_one_of_switchs_experts(tmp_path):
    folder = save_random(tiny_config("switch_transformers"), tmp_path)
    footprint = HfModel(folder).engine.footprint(F32, 16, "core")
    decoder_layer = 4 * (2 * 4 * 64 * 64 + 2 * 64 * 96)  # two attentions and one MLP
    reads = [layer.read for layer in footprint.layers]
    assert reads == pytest.approx([0, 0, decoder_layer, decoder_layer], rel=0.02)


@pytest.mark.parametrize("kind", [Model, HfModel])
@pytest.mark.parametrize("family", ["llama", "llama tied"])
def test_a_gpu_holds_the_output_matrix_and_not_the_embedding(tmp_path, kind, family):
    engine = kind(family_model(tmp_path, family, vocab_size=320), F32).engine
    assert engine.footprint(F32, 16, "torch").head == pytest.approx(4 * 64 * 320, rel=0.02)


@pytest.mark.parametrize("kind", [Model, HfModel])
def test_working_space_is_planned_for_the_context_in_use(tmp_path, kind):
    def working(longest, context):
        engine = kind(family_model(tmp_path, "llama", max_position_embeddings=longest), F32).engine
        cost = cost_of(engine.footprint(F32, 512, "torch"), "f32", "torch", engine.capabilities)
        record = model(layers=4, precision="f32", context=context, max_context=engine.max_context)
        return sizes_of(replace(record, costs=(cost,)), "torch").working

    needed = working(4096, 4096)
    assert needed <= working(1 << 20, 4096) < 1.2 * needed
    assert working(1 << 20, 30_000) >= working(30_000, 30_000) > needed
