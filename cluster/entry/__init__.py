"""A request at the node that the client called: its prompt, its routing, its dispatch and its events."""
