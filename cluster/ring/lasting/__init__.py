"""Lasting KV: pages outlive their plan, their process and their node."""
