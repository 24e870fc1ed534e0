"""Sentence models: BERT-like encoders that give one vector for a text."""
