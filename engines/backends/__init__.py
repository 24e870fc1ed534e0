"""How a device computes: the C core for CPUs, and torch for every device."""
