"""How weights lie in files and in memory: safetensors, GGUF, and Ringlet's own blocks."""
