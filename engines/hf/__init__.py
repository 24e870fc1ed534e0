"""The transformers engine: it runs a range of layers on transformers' own modules."""
