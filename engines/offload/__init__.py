"""Mixtures of experts that are larger than memory. Internal."""
