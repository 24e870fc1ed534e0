"""Reads safetensors checkpoints that another tool quantized: FP8, AWQ, GPTQ, MLX and compressed-tensors."""
