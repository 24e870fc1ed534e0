"""The settings of the gated delta net, which Qwen3.5 and Qwen3-Next have between their attention layers."""

from collections.abc import Mapping
from typing import Any

from engines.formats.gguf.families import GgufFamily
from engines.formats.gguf.header import Header
from engines.formats.gguf.metadata import Metadata

LINEAR = "linear_attention"


def delta_net_settings(
    keys: Metadata, header: Header, family: GgufFamily, config: Mapping[str, Any]
) -> dict[str, Any]:
    """Two of these are not transformers' own. They say how the converter ordered the tensors.

    The order is kept, since the blocks of a quantized output matrix span several heads.
    """
    layers = config["num_hidden_layers"]
    interval = keys.count("full_attention_interval", 4)
    recurrent = [(layer + 1) % interval != 0 for layer in range(layers)]
    if "attention.recurrent_layers" in keys:
        listed = keys.numbers("attention.recurrent_layers", keys.count("block_count"))
        recurrent = [bool(flag) for flag in listed[:layers]]
    value_heads = keys.count("ssm.time_step_rank")
    value_dim, spare = divmod(keys.count("ssm.inner_size"), value_heads)
    if spare:
        keys.refuse("ssm.inner_size", f"can't be shared among {value_heads} heads")
    return {
        "layer_types": [LINEAR if flag else "full_attention" for flag in recurrent],
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
        "linear_num_key_heads": keys.count("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": keys.count("ssm.state_size"),
        "linear_value_head_dim": value_dim,
        "linear_tiled_heads": family.tiled_heads,
        # The first files of Qwen3-Next have its projection as it was.
        "linear_sorted_qkvz": not any(name.endswith("ssm_in.weight") for name in header.tensors),
    }
