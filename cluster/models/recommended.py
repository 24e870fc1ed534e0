"""The models that have a short name. The names follow Ollama's, and the files come from the Hugging Face hub."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Recommended:
    short_name: str
    name: str  # on the hub
    billions: float  # of parameters
    use: str
    active_billions: float = 0  # those that one token reads, in a mixture


# A family's first entry is the one that its name means without a size.
RECOMMENDED = (
    Recommended("qwen3.5:9b", "unsloth/Qwen3.5-9B-GGUF:Q4_K_M", 9, "chat, tools, reasoning"),
    Recommended("qwen3.5:4b", "unsloth/Qwen3.5-4B-GGUF:Q4_K_M", 4.2, "chat, tools, reasoning"),
    Recommended("qwen3:8b", "Qwen/Qwen3-8B-GGUF:Q4_K_M", 8.2, "chat, tools, reasoning"),
    Recommended("qwen3-coder:30b", "unsloth/Qwen3-Coder-30B-A3B-Instruct-GGUF:Q4_K_M", 30.5, "code", 3.3),
    Recommended("gpt-oss:20b", "openai/gpt-oss-20b", 21, "chat, tools, reasoning", 3.6),
    Recommended("gemma3:4b", "ggml-org/gemma-3-4b-it-GGUF:Q4_K_M", 3.9, "chat"),
    Recommended("llama3.2:3b", "bartowski/Llama-3.2-3B-Instruct-GGUF:Q4_K_M", 3.2, "chat, tools"),
    Recommended("granite3.1-moe:1b", "ibm-granite/granite-3.1-1b-a400m-instruct", 1.3, "chat, tools", 0.4),
    Recommended("smollm2:1.7b", "HuggingFaceTB/SmolLM2-1.7B-Instruct", 1.7, "chat"),
    Recommended("smollm2:360m", "HuggingFaceTB/SmolLM2-360M-Instruct", 0.36, "trying things out"),
    Recommended("smollm2:135m", "HuggingFaceTB/SmolLM2-135M-Instruct", 0.135, "trying things out"),
    Recommended("all-minilm:22m", "sentence-transformers/all-MiniLM-L6-v2", 0.023, "embeddings"),
)


def recommended(name: str) -> Recommended | None:
    """Finds an entry by its short name, with or without the size."""
    wanted = name.lower().removesuffix(":latest")
    for entry in RECOMMENDED:
        if wanted in (entry.short_name, entry.short_name.partition(":")[0]):
            return entry
    return None
