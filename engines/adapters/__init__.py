"""LoRA adapters: reading PEFT's folders, and applying them to the rows of a batch. Internal."""
