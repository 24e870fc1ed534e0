"""`ringlet adapters`"""


def adapters() -> None:
    """List, add and remove LoRA adapters."""
