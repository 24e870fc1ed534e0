"""Runs a Ringlet node inside a program.

These names are the whole Python interface. `cluster`, `engines` and `topology` are internal.
"""

from cluster import __version__
from ringlet._node import Error, Node

__all__ = ["Error", "Node", "__version__"]
