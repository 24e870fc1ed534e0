"""Sentence models: encoders and decoders that give one vector for a text, or one score for a pair of texts."""
