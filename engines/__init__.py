"""Runs one shard of a model on one device. Internal."""
