"""Chooses the adapters that answer a request."""
