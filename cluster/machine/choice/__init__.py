"""Chooses a backend for each device: it tries them in child processes, and takes the fastest that passes."""
