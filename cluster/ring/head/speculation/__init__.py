"""Guesses at a stream's next tokens, which fill the time that the ring would idle. They never change an answer."""
