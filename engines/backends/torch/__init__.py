"""torch's kernels: the oracle, and any GPU that torch can use."""
