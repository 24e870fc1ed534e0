import pytest

from engines.precision import Precision
from tests.engines.hf.support import HfModel, save_random, tiny_config
from tests.support.families import family_model
from tests.support.shards import Model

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
