"""Checks every backend and device, and times two models beside llama.cpp. docs/performance.md has the method."""
