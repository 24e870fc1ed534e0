"""The budget of time and memory under which a node does all the work that grows with a request."""
