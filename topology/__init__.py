"""Pure decisions about who holds what: no I/O, clock or tensors. Internal."""
