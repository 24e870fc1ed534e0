"""What is known about transformers' families, by `model_type`. The tests run every name here."""

# Their layers pass on nothing but hidden states, and each keeps its own state in the cache.
SPLITTABLE = frozenset({
    "apertus", "bamba", "bloom", "codegen", "cohere", "cohere2", "deepseek_v2", "deepseek_v3", "ernie4_5",
    "ernie4_5_moe", "exaone4", "falcon", "falcon_h1", "falcon_mamba", "gemma", "gemma2", "gemma3_text",
    "glm", "glm4", "glm4_moe", "gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox", "gpt_oss", "gptj", "granite",
    "granitemoe", "granitemoehybrid", "hunyuan_v1_dense", "jamba", "lfm2", "lfm2_moe", "llama", "mamba",
    "mamba2", "minimax_m2", "ministral", "ministral3", "mistral", "mixtral", "mpt", "nemotron",
    "nemotron_h", "olmo", "olmo2", "olmo3", "olmoe", "opt", "phi", "phi3", "phimoe", "qwen2", "qwen2_moe",
    "qwen3", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_moe", "qwen3_next", "seed_oss", "smollm3",
    "stablelm", "starcoder2",
})  # fmt: skip

# A later layer reads an earlier one's keys, values or weights, or the embeddings.
SHARING = frozenset({"gemma3n_text", "gemma4_text", "zamba2"})

# Their scan starts from the cached state only when it is given a single token.
STEPWISE = frozenset({"falcon_mamba", "jamba", "mamba"})

# The setting that holds the chunk length of their Mamba-2 scan.
SCAN_CHUNKS = dict.fromkeys(("mamba2", "nemotron_h", "zamba2"), "chunk_size")
SCAN_CHUNKS |= dict.fromkeys(("bamba", "falcon_h1", "granitemoehybrid"), "mamba_chunk_size")

ENCODER_DECODERS = frozenset({"mt5", "switch_transformers", "t5", "umt5"})

# transformers builds these with their image and audio towers, but on text each is its language model.
WRAPPERS = frozenset({"gemma3", "gemma3n", "gemma4"})

# Vision models whose prompt attends in both directions, which their decoder alone would not do.
PREFIX_MODELS = frozenset({"paligemma"})


def unsplittable(family: str) -> str:
    """Returns why the family must run on one device, or an empty string if it need not."""
    if family in SPLITTABLE:
        return ""
    if family in ENCODER_DECODERS:
        return "it is an encoder-decoder"
    if family in SHARING:
        return "its layers share state"
    return f"{family} models are not known to split correctly"


def is_verified(family: str) -> bool:
    return family in SPLITTABLE | SHARING | ENCODER_DECODERS
