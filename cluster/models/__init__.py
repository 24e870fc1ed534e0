"""A model's files, stored weights, tokenizer and chat template."""
