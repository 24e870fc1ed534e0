"""MLX, for Apple's GPUs. Only `backend`, `layout` and `sizes` can be imported where it is not installed."""
