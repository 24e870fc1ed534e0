"""Ollama's API. Internal."""
