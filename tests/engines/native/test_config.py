import json

import pytest

from engines.errors import ModelError
from engines.formats.config_json import ConfigJson
from engines.native.config import read_config
from tests.support.families import FAMILIES, family_model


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
        ({"is_causal": False}, "is_causal"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(tiny, change, named):
    with pytest.raises(ModelError, match=named):
        read_config(json.loads((tiny / "config.json").read_text()) | change)


# They matter only in training or to the tokenizer, or say again what another key says.
HARMLESS = {
    "attention_dropout", "embd_pdrop", "resid_pdrop", "initializer_range", "pretraining_tp", "use_cache",
    "output_router_logits", "router_aux_loss_coef", "router_jitter_noise", "bos_token_id", "eos_token_id",
    "dtype", "pad_token_id", "transformers_version", "_sliding_window_pattern", "no_rope_layer_interval",
}  # fmt: skip


@pytest.mark.parametrize("family", [name for name in FAMILIES if " " not in name])
def test_every_setting_that_transformers_saves_is_read_or_harmless(tmp_path, monkeypatch, family):
    values = json.loads((family_model(tmp_path, family) / "config.json").read_text())
    read = set()
    plain_get = ConfigJson.get

    def get(self, key, default=None):
        read.add(key)
        return plain_get(self, key, default)

    monkeypatch.setattr(ConfigJson, "get", get)
    read_config(values)
    assert values.keys() - read - HARMLESS == set()
