import pytest

from engines.precision import Precision
from tests.engines.hf.support import Borrowed, save_random, tiny_config
from tests.support.families import family_model
from tests.support.shards import Model

F32 = Precision.F32


def test_both_engines_count_only_the_weights_that_a_token_reads(tmp_path):
    folder = family_model(tmp_path, "mixtral", intermediate_size=96, vocab_size=320)  # 2 of 5 experts
    native, borrowed = (kind(folder, F32).engine.footprint(F32, 16, True) for kind in (Model, Borrowed))
    expert, output = 4 * 3 * 64 * 96, 4 * 64 * (320 + 1)
    for footprint in (native, borrowed):
        assert footprint.layer_read == footprint.layer - 3 * expert
        assert footprint.head_read == output


def test_an_answer_reads_no_encoder_and_one_of_switchs_experts(tmp_path):
    folder = save_random(tiny_config("switch_transformers"), tmp_path)
    footprint = Borrowed(folder).engine.footprint(F32, 16, True)
    decoder_layer = 4 * (2 * 4 * 64 * 64 + 2 * 64 * 96)  # two attentions and one MLP
    assert 4 * footprint.layer_read == pytest.approx(2 * decoder_layer, rel=0.02)
