"""The architectures that can be read, and how each differs from Llama."""

from dataclasses import dataclass, replace

from engines.errors import ModelError
from engines.formats.gguf.metadata import Metadata


@dataclass(frozen=True)
class GgufFamily:
    """How one architecture's keys and tensors map to transformers'."""

    model_type: str
    class_name: str
    interleaved: bool = False  # q and k have RoPE's pairs in neighbouring rows, not half a head apart
    biases: tuple[str, ...] = ()  # the switches that its config.json has
    qkv_bias: bool = False  # always there, with none on the output
    qk_norm: bool = False
    fused: bool = False
    experts: bool = False
    windowed: bool = False  # a sliding window, if there is one, is on every layer
    gemma: bool = False
    gemma4: bool = False  # its norms are stored as they are used, unlike those of `gemma`
    granite: bool = False
    sigmoid_experts: bool = False
    latent: bool = False
    gpt_oss: bool = False
    hybrid: bool = False  # it has gated delta nets, gated attention and, with experts, a gated shared one
    tiled_heads: bool = False  # the delta net's value heads take turns at its key heads
    mlp_norm: str = "ffn_norm"  # the name of the norm before the MLP
    vision: bool = False  # it is the decoder of a vision model, whose RoPE has an axis for each of an image's
    usual_theta: float | None = None  # only where converters leave RoPE's base out if it is this


_ATTENTION = ("attention_bias",)
_BOTH = ("attention_bias", "mlp_bias")
MISTRAL = GgufFamily("mistral", "MistralForCausalLM", interleaved=True, windowed=True)
MIXTRAL = GgufFamily("mixtral", "MixtralForCausalLM", interleaved=True, windowed=True, experts=True)
MINISTRAL3 = GgufFamily("ministral3", "Ministral3ForCausalLM", interleaved=True, windowed=True)
_HYBRID = GgufFamily(
    "qwen3_next", "Qwen3NextForCausalLM", qk_norm=True, hybrid=True, mlp_norm="post_attention_norm"
)
_QWEN3_5 = replace(_HYBRID, tiled_heads=True, vision=True)
FAMILIES = {
    "llama": GgufFamily("llama", "LlamaForCausalLM", interleaved=True, biases=_BOTH, usual_theta=10_000),
    "mistral3": MISTRAL,
    "qwen2": GgufFamily("qwen2", "Qwen2ForCausalLM", qkv_bias=True),
    "qwen3": GgufFamily("qwen3", "Qwen3ForCausalLM", biases=_ATTENTION, qk_norm=True),
    "qwen3moe": GgufFamily("qwen3_moe", "Qwen3MoeForCausalLM", biases=_ATTENTION, qk_norm=True, experts=True),
    "qwen3next": replace(_HYBRID, experts=True),
    "qwen35": replace(_QWEN3_5, model_type="qwen3_5_text", class_name="Qwen3_5ForCausalLM"),
    "qwen35moe": replace(
        _QWEN3_5, model_type="qwen3_5_moe_text", class_name="Qwen3_5MoeForCausalLM", experts=True
    ),
    "gemma2": GgufFamily("gemma2", "Gemma2ForCausalLM", biases=_ATTENTION, gemma=True, usual_theta=10_000),
    "gemma3": GgufFamily("gemma3_text", "Gemma3ForCausalLM", biases=_ATTENTION, qk_norm=True, gemma=True),
    "gemma4": GgufFamily("gemma4_text", "Gemma4ForCausalLM", qk_norm=True, gemma4=True),
    "phi3": GgufFamily("phi3", "Phi3ForCausalLM", fused=True, windowed=True),
    "smollm3": GgufFamily("smollm3", "SmolLM3ForCausalLM", interleaved=True, biases=_BOTH),
    "granite": GgufFamily("granite", "GraniteForCausalLM", interleaved=True, biases=_BOTH, granite=True),
    "granitemoe": GgufFamily(
        "granitemoe", "GraniteMoeForCausalLM", interleaved=True, biases=_ATTENTION, experts=True, granite=True
    ),
    "glm4moe": GgufFamily(
        "glm4_moe",
        "Glm4MoeForCausalLM",
        biases=_ATTENTION,
        experts=True,
        sigmoid_experts=True,
        mlp_norm="post_attention_norm",
    ),
    "deepseek2": GgufFamily(
        "deepseek_v3", "DeepseekV3ForCausalLM", experts=True, sigmoid_experts=True, latent=True
    ),
    "gpt-oss": GgufFamily(
        "gpt_oss",
        "GptOssForCausalLM",
        biases=_ATTENTION,
        experts=True,
        gpt_oss=True,
        mlp_norm="post_attention_norm",
    ),
}
FAMILIES |= {f"{name}vl": replace(FAMILIES[name], vision=True) for name in ("qwen2", "qwen3")}
FAMILIES["qwen3vlmoe"] = replace(FAMILIES["qwen3moe"], vision=True)


def family_of(metadata: Metadata) -> GgufFamily:
    architecture = metadata.text("general.architecture")
    if architecture not in FAMILIES:
        raise ModelError(
            f"GGUF models of architecture {architecture[:80]!r} are not supported; "
            f"these are: {', '.join(FAMILIES)}"
        )
    kind = metadata.text("general.type", "model")
    if kind != "model":
        raise ModelError(f"this GGUF file is of type {kind[:80]!r}, not a model")
    if architecture == "llama" and metadata.count("llama.expert_count", 0, least=0):
        return MIXTRAL
    if architecture == "llama" and metadata.count("llama.attention.sliding_window", 0, least=0):
        return MISTRAL
    if architecture == "mistral3" and metadata.text("mistral3.rope.scaling.type", "") == "yarn":
        return MINISTRAL3
    return FAMILIES[architecture]
