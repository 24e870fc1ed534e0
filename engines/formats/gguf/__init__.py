"""Presents a GGUF file as a Hugging Face checkpoint. `model.GgufModel` is the entry point."""
