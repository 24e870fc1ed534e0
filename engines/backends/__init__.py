"""The decoder's operations, in C for CPUs and in torch for every device."""
