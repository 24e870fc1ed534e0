"""Anthropic's Messages API. Internal."""
