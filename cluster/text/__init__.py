"""A chat as one model reads and writes it: tools, reasoning and JSON. All of it is text, with no I/O."""
