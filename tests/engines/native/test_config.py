import json

import pytest

from engines.errors import ModelError
from engines.native.config import read_config


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"partial_rotary_factor": 2}, "rotate 32 of"),
        ({"layer_types": ["linear_attention"] * 4}, "linear_attention"),
        ({"rope_scaling": {"type": "novel", "factor": 2}}, "novel"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "low_freq_factor"),
        ({"rope_scaling": "yes"}, "RoPE"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, "key-value heads"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
        ({"mlp_bias": "no"}, "mlp_bias"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(tiny, change, named):
    with pytest.raises(ModelError, match=named):
        read_config(json.loads((tiny / "config.json").read_text()) | change)
