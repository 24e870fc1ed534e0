import json

import pytest

from engines.errors import ModelError
from engines.select import engine_for


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "novel", "factor": 2}}, "novel"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "original_max_position_embeddings"),
        ({"rope_scaling": "yes"}, "RoPE"),
        ({"quantization_config": {"quant_method": "awq"}}, "already quantized"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, "key-value heads"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
        ({"mlp_bias": "no"}, "mlp_bias"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(tiny, change, named):
    with pytest.raises(ModelError, match=named):
        engine_for(json.loads((tiny / "config.json").read_text()) | change)
