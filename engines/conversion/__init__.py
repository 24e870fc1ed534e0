"""Converts a checkpoint's tensors into the vectors and matrices that a part stores, for every engine."""
