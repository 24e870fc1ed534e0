"""Ringlet's daemon and command line. Internal: the public Python is the `ringlet` package."""

__version__ = "0.2.0"
