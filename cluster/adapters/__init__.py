"""LoRA adapters across the ring, and the router that chooses among them. Internal."""
