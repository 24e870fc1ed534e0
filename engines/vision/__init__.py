"""Image encoders, borrowed from transformers. Their rows take the place of image tokens' embeddings."""
