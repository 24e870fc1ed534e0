"""OpenAI's Responses API. Internal."""
