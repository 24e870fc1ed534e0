"""GPUs, through ggml's kernels for CUDA, HIP, Vulkan and Metal (see docs/ggml.md)."""
