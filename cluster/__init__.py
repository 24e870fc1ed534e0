"""Ringlet's daemon and command line. Internal: the commands and HTTP routes are the public interface."""

__version__ = "0.1.0"
