"""Speculative decoding: draft tokens fill the time that the ring would idle. They never change an answer."""
