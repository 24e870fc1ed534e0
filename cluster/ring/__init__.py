"""Pipeline parallelism: this node's stages, the links between them, and the layers and KV that it holds."""
