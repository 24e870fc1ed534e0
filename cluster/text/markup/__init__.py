"""Turns a model's Markdown into a tree, from which the dashboard builds its elements."""
